"""What every adapter remembers of its framework's loop, between one hook and the next."""

from rlplacement.client.launcher_link import report_step, should_stop


class Steps:
    def __init__(self) -> None:
        self.last: int | None = None
        # Whether the loop must save after the last step, and then end.
        self.stopping = False
        self._being_written: int | None = None

    def finish(self, step: int, *, is_final: bool = False) -> bool:
        """Reports a step, once, and returns `stopping`."""
        if step != self.last:
            self.last = step
            # A job that ends anyway must not be started again, as it would be after a stop.
            self.stopping = not is_final and should_stop()
            report_step(step)
        return self.stopping

    def save(self, step: int, *, in_background: bool = False) -> None:
        """Reports a save that has returned. The frameworks complete one save before they begin the next."""
        if in_background:
            self.complete_save()
        self._being_written = step
        if not in_background:
            self.complete_save()

    def complete_save(self) -> None:
        if self._being_written is not None:
            report_step(self._being_written, saved=True)
            self._being_written = None
