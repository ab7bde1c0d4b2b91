"""An event loop that does no I/O, and whose time jumps straight to the next timer."""

import asyncio
import contextlib
import time
import uuid
from datetime import UTC, datetime

# What `time.time()` gives when the loop's own time is zero: 2030-01-01.
EPOCH = 1_893_456_000


class Clock(asyncio.BaseEventLoop):
    def __init__(self, random):
        super().__init__()
        self._now, self._random, self._errors = 1000.0, random, []
        # The base class waits for I/O in `self._selector.select`.
        self._selector, self._clock_resolution = self, 1e-6
        self.set_exception_handler(lambda _, context: self.fail(_error_of(context)))

    def time(self):
        return self._now

    def wall_time(self):
        return EPOCH + self._now

    def timestamp(self, later=0):
        return datetime.fromtimestamp(self.wall_time() + later, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def advance(self, seconds):
        """Runs all that is due in this time. Raises what a callback or an unawaited task has raised."""
        timer = self.call_later(seconds, self.stop)
        with self._in_place_of_the_real_clock():
            self.run_forever()
        timer.cancel()
        if self._errors:
            error, self._errors = self._errors[0], []
            raise error

    def fail(self, error):
        """Makes `advance` raise the error, where the controller cannot catch it and carry on."""
        self._errors.append(error)
        self.stop()

    def debounced(self, seconds, function):
        """Returns a trigger. However often it is pulled, `function` runs once, `seconds` after the first."""
        scheduled = False

        def run():
            nonlocal scheduled
            scheduled = False
            function()

        def trigger():
            nonlocal scheduled
            if not scheduled:
                scheduled = True
                self.call_later(seconds, run)

        return trigger

    def run_in_executor(self, executor, function, *arguments):
        """Runs `asyncio.to_thread` inline. Other tasks still get a turn, as they would beside a thread."""
        future = self.create_future()

        def run():
            if not future.cancelled():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

        self.call_later(0.005, run)
        return future

    def select(self, timeout):
        self._now += timeout
        return ()

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    @contextlib.contextmanager
    def _in_place_of_the_real_clock(self):
        real = time.time, time.monotonic, uuid.uuid4
        time.time, time.monotonic = self.wall_time, self.time
        uuid.uuid4 = lambda: uuid.UUID(int=self._random.getrandbits(128), version=4)
        try:
            yield
        finally:
            time.time, time.monotonic, uuid.uuid4 = real


def _error_of(context):
    return context.get("exception") or RuntimeError(context["message"])
