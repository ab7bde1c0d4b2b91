"""A file in which a job's workers note what they do, and through which a test holds them up."""

import json
import os
import time
from pathlib import Path

from tests.waiting import wait_until

VARIABLE = "JOURNAL_FOLDER"
STALL_SECONDS = 6


class Journal:
    def __init__(self, folder=None):
        self.folder = Path(folder or os.environ[VARIABLE])
        self._file = self.folder / "journal"
        self._file.touch()

    def note(self, event, value=None):
        with self._file.open("a") as file:
            file.write(json.dumps([event, value]) + "\n")

    def values(self, event):
        return [
            value for each, value in map(json.loads, self._file.read_text().splitlines()) if each == event
        ]

    def note_slowly(self, event, value):
        """The first of its kind outlasts the limit for a step, so the launcher must have been told of it."""
        if not self.values(event):
            time.sleep(STALL_SECONDS + 1)
        self.note(event, value)

    def hold(self):
        """Waits for the test to let it go on. The launcher is told, since that may outlast a step."""
        import rlplacement

        with rlplacement.busy("validation"):
            self.note("held")
            wait_until(lambda: self.values("released"), "the test to let the job go on")
