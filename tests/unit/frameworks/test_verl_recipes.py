"""A recipe's loop that calls its workers itself, and so passes the adapter's hook for a step."""

import contextlib
import sys
from types import SimpleNamespace

import pytest

from rlplacement.frameworks.adapters import steps, verl

LAST_STEP = 5


class Settings(SimpleNamespace):
    def get(self, name):
        return None


@pytest.mark.parametrize(
    ("asked_in", "saved", "stops"), [(1, 2, True), (3, 4, True), (4, LAST_STEP, False), (9, LAST_STEP, False)]
)
def test_it_reports_each_step_and_stops_after_the_next_unless_it_is_the_last(
    monkeypatch, asked_in, saved, stops
):
    class Tracking:
        def log(self, data, step):
            logged.append(step)

    class Recipe:
        config = SimpleNamespace(trainer=Settings(save_freq=100))
        global_steps, total_training_steps = 0, LAST_STEP
        __init__ = init_workers = _validate = _update_actor = _save_checkpoint = lambda self: None

        def fit(self):
            Tracking().log(data={"val/score": 0}, step=0)
            for step in range(1, LAST_STEP + 1):
                self.global_steps = step
                if step == LAST_STEP or step % self.config.trainer.save_freq == 0:
                    self._save_checkpoint()
                Tracking().log({"timing_s/step": 1}, step)

    logged, reports = [], []
    monkeypatch.setitem(sys.modules, "verl.utils.tracking", SimpleNamespace(Tracking=Tracking))
    monkeypatch.setattr(verl, "resume_problems", lambda config: iter(()))
    monkeypatch.setattr(steps, "should_stop", lambda: trainer.global_steps >= asked_in)
    monkeypatch.setattr(steps, "report_step", lambda step, saved=False: reports.append((step, saved)))
    verl.adapt_legacy_trainer(SimpleNamespace(RayPPOTrainer=Recipe))
    trainer = Recipe()

    with pytest.raises(verl.StoppedOnRequest) if stops else contextlib.nullcontext():
        trainer.fit()

    assert reports[:saved] == [*((step, False) for step in range(1, saved)), (saved, True)]
    assert logged == list(range(saved + (not stops)))
