"""What goes to standard error: errors, notes and progress. Standard output holds only results."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

_QUIET_SECONDS = 1.0
_LOG_SECONDS = 10.0


class BadInput(click.ClickException):
    """A mistake in a file or a flag, or a cluster that can't be read."""

    exit_code = 2

    def format_message(self) -> str:
        return "\n".join(printable(line) for line in self.message.split("\n"))


def printable(text: str) -> str:
    """Escapes control characters, so that text from a file or a cluster can't drive the terminal."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def note(text: str) -> None:
    click.echo(f"Note: {printable(text)}", err=True)


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Shows the activity if it takes long: as a spinner on a terminal, and otherwise as a periodic line."""
    done = threading.Event()
    thread = threading.Thread(target=_show_progress, args=(printable(activity), done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _show_progress(activity: str, done: threading.Event) -> None:
    started = time.monotonic()
    if not sys.stderr.isatty():
        while not done.wait(_LOG_SECONDS):
            click.echo(f"{activity} ({time.monotonic() - started:.0f} s)", err=True)
    elif not done.wait(_QUIET_SECONDS):
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(activity)) as status:
            while not done.wait(0.5):
                status.update(Text(f"{activity} ({time.monotonic() - started:.0f} s)"))
