"""Carries each call from a controller to the API server or to a Ray dashboard, well or badly.

Calls are chosen by keywords that name attributes of `Call`. `path` matches any part of the path.

    with sim.network.disturb("down", target="dashboard"): ...
    with sim.network.disturb(403, method="PATCH", path="/pods/"): ...
    with sim.network.disturb("silent", method="WATCH"): ...     # events wait until the block ends
    sim.network.after(lambda call: sim.controller.kill(), write=True, skip=2)
    sim.network.before(lambda call: sim.fail_node("r0-h0"), job="apply")
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from rlplacement.api.packing import unpack

_REQUEST_TIMEOUT_SECONDS = 20
SLOW_SECONDS = 1.5


class Disturbed(Exception):
    """The call did not reach its server. `mode` is "down", "silent", "nonsense" or an HTTP status."""

    def __init__(self, mode):
        self.mode = mode


@dataclass
class Call:
    # The controller that makes it.
    caller: object
    # "api" or "dashboard".
    target: str
    method: str
    path: str
    body: object = field(default=None, repr=False)
    # Hands the call to its server. A test can keep an intercepted call, and deliver it late.
    deliver: Callable | None = field(default=None, repr=False)
    # The name of the RayCluster whose dashboard is called.
    cluster: str | None = None
    at: float = 0

    @property
    def write(self):
        """Whether it changes something that matters. Leases, Events and the clearing of jobs do not."""
        if self.target == "dashboard":
            return self.method in ("POST", "PUT")
        return (
            self.method not in ("GET", "WATCH") and "/leases" not in self.path and "/events" not in self.path
        )

    @property
    def job(self):
        """What the Ray job that it submits is for: "survey", "apply" or "release". Otherwise None."""
        return self._order.get("action")

    @property
    def creates_groups(self):
        return any(group["bundles"] for group in self._order.get("groups", ()))

    @cached_property
    def _order(self):
        """Empty for other calls, and for an order that was uploaded beforehand."""
        submits = (self.method, self.path) == ("POST", "/api/jobs/")
        argument = self.body["entrypoint"].rsplit(maxsplit=1)[1] if submits else ""
        return unpack(argument) if argument and not argument.startswith("gcs://") else {}

    def matches(self, wanted):
        return all(
            value in self.path if name == "path" else getattr(self, name) == value
            for name, value in wanted.items()
        )


class Rule:
    """In force from its creation until `end()`, or the end of a `with` block."""

    def __init__(self, rules, effect, wanted, skip=0):
        self.effect, self.wanted, self.skip, self._rules = effect, wanted, skip, rules
        # The call that set off a hook.
        self.call = None
        rules.append(self)

    def end(self):
        if self in self._rules:
            self._rules.remove(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end()


class Network:
    def __init__(self, clock, random):
        self._clock, self._random = clock, random
        self._disturbances, self._before, self._after, self._calls = [], [], [], []

    def disturb(self, mode, **wanted):
        """`mode` is "down", "silent" (calls time out), "slow", "nonsense" or an HTTP status."""
        return Rule(self._disturbances, mode, wanted)

    def before(self, action, *, skip=0, **wanted):
        """Runs `action(call)` once, just before a call reaches its server. `skip` calls pass first."""
        return Rule(self._before, action, wanted, skip)

    def after(self, action, *, skip=0, **wanted):
        """The same, once the call has taken effect and before the controller has its answer."""
        return Rule(self._after, action, wanted, skip)

    def calls(self, since=0, **wanted):
        """The calls that were made since this time, those that failed included."""
        return [call for call in self._calls if call.at >= since and call.matches(wanted)]

    def mode_for(self, call):
        return next((rule.effect for rule in self._disturbances if call.matches(rule.wanted)), None)

    async def carry(self, call):
        """Returns what the server answers, or raises Disturbed."""
        self._raise_if_killed(call)
        call.at = self._clock.time()
        self._calls.append(call)
        mode = self.mode_for(call)
        delays = {"silent": _REQUEST_TIMEOUT_SECONDS, "slow": SLOW_SECONDS}
        await asyncio.sleep(delays.get(mode) or self._random.uniform(0.002, 0.02))
        if mode not in (None, "slow"):
            raise Disturbed(mode)
        self._run_hooks(self._before, call)
        try:
            return call.deliver()
        finally:
            self._run_hooks(self._after, call)
            if call.write:
                # The write's own event, and other people's writes, may overtake the answer.
                await asyncio.sleep(self._random.uniform(0, 0.02))

    def _run_hooks(self, hooks, call):
        for rule in [rule for rule in hooks if call.matches(rule.wanted)]:
            rule.skip -= 1
            if rule.skip < 0:
                rule.end()
                rule.call = call
                try:
                    rule.effect(call)
                except Exception as error:
                    self._clock.fail(error)
        self._raise_if_killed(call)

    def _raise_if_killed(self, call):
        # A killed process runs no `finally` block. Ours do run, so they must reach nobody.
        if call.caller.killed:
            raise asyncio.CancelledError
