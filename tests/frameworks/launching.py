"""A Ray job whose entrypoint is `rlplacement run`, on a placement that the test has reserved."""

import os
import shlex

from ray.job_submission import JobSubmissionClient

import rlplacement
from rlplacement.api.progress import METADATA_KEY, Progress, report_id
from tests.frameworks import journal
from tests.waiting import wait_until

TIMEOUT_SECONDS = 600


class Run:
    def __init__(self, lab, name, spec, folder):
        self._lab, self._name, self._spec = lab, name, spec
        self._client, self._id = JobSubmissionClient(lab.dashboard_url), None
        self.placement = rlplacement.reserve(name, spec)
        self.journal = journal.Journal(folder)

    def start(self, *command, env=(), path=(), stall_seconds=journal.STALL_SECONDS):
        launcher = ["rlplacement", "run", "--max-restarts=0", f"--stall-seconds={stall_seconds}"]
        variables = {journal.VARIABLE: str(self.journal.folder), **dict(env)}
        variables["PYTHONPATH"] = os.pathsep.join([*map(str, path), "${PYTHONPATH}"])
        self._id = self._client.submit_job(
            entrypoint=shlex.join(["python", "-m", *launcher, "--", "python", "-m", *map(str, command)]),
            runtime_env={"env_vars": variables},
        )

    @property
    def log(self):
        return self._client.get_job_logs(self._id)

    @property
    def progress(self):
        record = self._lab.get(f"/api/jobs/{report_id(self._name)}")
        return Progress.model_validate_json(record["metadata"][METADATA_KEY])

    def wait_until(self, check, what):
        def checked():
            assert not self._has_ended(), f"the job ended before {what}"
            return check()

        return wait_until(checked, what, timeout=TIMEOUT_SECONDS)

    def stop_once_held(self):
        """Edits the placement, so that the launcher asks the job to stop, and then lets the job go on."""
        self.wait_until(lambda: self.journal.values("held"), "the job to be held")
        added = {"name": "added", "resources": {"cpu": 1}}
        rlplacement.reserve(self._name, self._spec | {"components": [*self._spec["components"], added]})
        self.wait_until(lambda: self.progress.state == "Stopping", "the launcher to ask for a stop")
        self.journal.note("released")

    def exit_code(self):
        wait_until(self._has_ended, "the job to end", timeout=TIMEOUT_SECONDS)
        return self._client.get_job_info(self._id).driver_exit_code

    def interruptions(self):
        return [(each.cause, each.steps_lost) for each in self.progress.interruptions]

    def close(self):
        if self._id:
            # pytest shows it if the test has failed.
            print(self.log)
            self._client.stop_job(self._id)
            self.exit_code()
        self.placement.release()

    def _has_ended(self):
        return self._client.get_job_status(self._id).is_terminal()
