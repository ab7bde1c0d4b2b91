"""How the processes of a job talk to `rlplacement run`. Outside `run`, these calls do nothing.

Any program may call `should_stop`, `report_step` and `busy`. A framework's adapter has the rest too:

- `placement_name` says which placement the command runs on.
- `refuse` ends the run with a message, and with no restart.
- `busy` marks a start, a validation or a save, so that a slow one is not taken for a hang.
- `framework_restarts` names the components whose loss leaves the command running.

Each process keeps one TCP connection to the launcher, on which it writes a line of JSON for each call and
waits for no reply. The launcher writes one byte whenever its wish to stop changes. This module imports only
the standard library, and works before `ray.init`.
"""

import contextlib
import json
import logging
import operator
import os
import select
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Literal, get_args

# It holds "HOST PORT TOKEN". The token is new for each start of the command.
LINK_VARIABLE = "RLPLACEMENT_RUN"
PLACEMENT_VARIABLE = "RLPLACEMENT_PLACEMENT"
STOP, GO_ON = b"1", b"0"
MAX_STEP = 2**53

Activity = Literal["start", "validation", "save"]

# Only a process's first call may wait for long, which is long enough for Linux to send a lost SYN again.
_FIRST_WAIT_SECONDS = 1.5
_LATER_WAIT_SECONDS = 0.05
_RECONNECT_SECONDS = 30
_MAX_REFUSAL_CHARACTERS = 4000


def under_launcher() -> bool:
    return LINK_VARIABLE in os.environ


def placement_name() -> str | None:
    """The placement that `run` has started this job on."""
    return os.environ.get(PLACEMENT_VARIABLE)


def should_stop() -> bool:
    """True once `rlplacement run` wants the program to save and exit. It then starts the command again.

    Ranks that must save together should ask in one process, since two may get different answers in one step.
    """
    return under_launcher() and _link.should_stop()


def report_step(step: int, *, saved: bool = False) -> None:
    """Tells `rlplacement run` that a step has finished, and whether a restart would resume after it.

    For a save that finishes in the background, report its step again with `saved` once it is complete.
    """
    if under_launcher():
        if not 0 <= (number := operator.index(step)) <= MAX_STEP:
            raise ValueError(f"step must be between 0 and {MAX_STEP}, not {step}")
        _link.send("step", number, bool(saved))


@contextlib.contextmanager
def busy(activity: Activity) -> Iterator[None]:
    """Marks a block that may take far longer than a step. It also works as a decorator, and may be nested.

    Nothing is lost by ending a job in its "start", so a move that is due then does not wait for a step.
    """
    if activity not in get_args(Activity):
        raise ValueError(f"activity must be one of {', '.join(get_args(Activity))}, not {activity!r}")
    _link.send("begin", activity)
    try:
        yield
    finally:
        _link.send("end", activity)


def refuse(message: str) -> None:
    """Has `run` print the message, end the job and exit with 2. Under `run`, this raises `SystemExit`."""
    if under_launcher():
        _link.send("refuse", message[:_MAX_REFUSAL_CHARACTERS])
        raise SystemExit(2)


def framework_restarts(components: Iterable[str], *, follows_rebuilds: bool = False) -> None:
    """Names the components whose workers the framework starts again by itself, once their bundles are back.

    The command then runs on after the loss of a host that has only such workers. If their group is rebuilt
    and not healed, the command is started again, unless the framework `follows_rebuilds` to the new group.
    """
    _link.send("restarts", list(components), follows_rebuilds)


class _Link:
    """A launcher that is gone, frozen or cut off must neither fail the training nor hold it up."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._socket: socket.socket | None = None
        # This is 0 until a connection has failed.
        self._connect_at = 0.0
        # This is what the socket has not yet taken of the last line.
        self._unsent = b""
        self._wish = GO_ON
        self._has_said_stop = False

    def should_stop(self) -> bool:
        with self._connection() as connection:
            if connection:
                self._read_wish(connection, wait=0)
        # A launcher that has not heard the answer would take the exit that follows for the job's end.
        stop = self._has_said_stop or self._wish == STOP
        self._has_said_stop |= self.send("asked", stop) and stop
        return self._has_said_stop

    def send(self, *message: object) -> bool:
        """Returns whether the message is on its way. It is dropped if the socket's buffer is full."""
        if under_launcher():
            with self._connection() as connection:
                if connection and self._flush(connection):
                    self._unsent = json.dumps(message).encode() + b"\n"
                    return self._flush(connection)
        return False

    def _flush(self, connection: socket.socket) -> bool:
        with contextlib.suppress(BlockingIOError):
            while self._unsent:
                # Without the flag, a closed connection would kill a program that does not ignore SIGPIPE.
                self._unsent = self._unsent[connection.send(self._unsent, socket.MSG_NOSIGNAL) :]
        return not self._unsent

    @contextlib.contextmanager
    def _connection(self) -> Iterator[socket.socket | None]:
        with self._lock:
            try:
                if self._socket is None and time.monotonic() >= self._connect_at:
                    self._connect()
            except (OSError, ValueError) as error:
                self._give_up(error)
            try:
                yield self._socket
            except OSError as error:
                self._give_up(error)

    def _connect(self) -> None:
        host, port, token = os.environ[LINK_VARIABLE].split()
        wait = _LATER_WAIT_SECONDS if self._connect_at else _FIRST_WAIT_SECONDS
        self._socket = socket.create_connection((host, int(port)), wait)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unsent = token.encode() + b"\n"
        self._flush(self._socket)
        # The launcher answers a new connection with its wish, and a process may ask only once.
        self._read_wish(self._socket, wait)

    def _read_wish(self, connection: socket.socket, wait: float) -> None:
        readable = select.poll()
        readable.register(connection, select.POLLIN)
        if readable.poll(1000 * wait):
            if not (wishes := connection.recv(4096)):
                raise ConnectionError("it has closed the connection")
            self._wish = wishes[-1:]

    def _give_up(self, error: Exception) -> None:
        if not self._connect_at:
            logging.getLogger("rlplacement").warning("`rlplacement run` cannot be reached: %s", error)
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.close()
        self._socket, self._connect_at = None, time.monotonic() + _RECONNECT_SECONDS


_link = _Link()


def _forget_link() -> None:
    """A forked child would take its parent's bytes from the connection, and may have its lock held."""
    global _link
    _link = _Link()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_link)
