"""Throws faults at the world, and checks it after each."""

import time

from e2e import kube
from e2e.chaos import checks
from e2e.chaos.world import world


def run(faults, random):
    with world() as built, checks.ready_is_honest(built) as lies:
        before = checks.settle(built)
        for number, fault in enumerate(faults, 1):
            began = time.monotonic()
            print(f"{number:3} {fault.func.__name__} {fault.keywords or ''}", end=" ", flush=True)
            try:
                victims = fault(built, random) or set()
                after = checks.settle(built)
                checks.assert_undisturbed(before, after, victims)
                checks.assert_required_holds(built)
                assert not lies, f"Ready while a required constraint was broken: {lies}"
                assert built.controller.process.poll() is None, "the controller has crashed"
                assert kube.wait_until(built.controller.liveness, "the probe", retry=OSError) == "ok"
                assert not built.controller.logged_bugs(), built.controller.logged_bugs()
            except BaseException:
                print(
                    "failed. The controller's log ends:", built.controller.log.read_text()[-12_000:], sep="\n"
                )
                raise
            if victims:
                built.ray.start_actors("job")
                after = checks.settle(built)
            before = after
            print(f"ok, {time.monotonic() - began:.0f} s", flush=True)
        built.controller.kill()
        built.controller.start()
        kube.wait_until(lambda: not built.ray.our_jobs(), "a new leader to delete the jobs that are left")
