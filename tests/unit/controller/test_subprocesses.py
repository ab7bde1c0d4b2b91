"""Real child processes. The work must be picklable, so it is made of functions that can be imported."""

import asyncio
import json
import os
import time
from functools import partial
from pathlib import Path

import pytest

from rlplacement.controller import subprocesses as module
from rlplacement.controller.subprocesses import OverLimit, Subprocesses, WorkOutdated
from tests.waiting import wait_until

MIB = 2**20


def python(source):
    return partial(exec, source, {})


def forever(folder, name, *, mib=0):
    """Work that takes this much memory, writes its process id to a file, and never ends."""
    return python(
        f"import os, pathlib, time; held = b'x' * {mib * MIB}; "
        f"pathlib.Path({str(folder / name)!r}).write_text(str(os.getpid())); time.sleep(3600)"
    )


def start(subprocesses, namespace, work, is_outdated=lambda: False):
    return asyncio.create_task(subprocesses.plan(namespace, work, is_outdated))


async def pid_in(file):
    return int(
        await asyncio.to_thread(
            wait_until, lambda: file.exists() and file.read_text(), "a worker", interval=0.02
        )
    )


async def has_ended(pid):
    return await asyncio.to_thread(
        wait_until, lambda: not Path(f"/proc/{pid}").exists(), "its end", interval=0.02
    )


@pytest.fixture
async def subprocesses():
    made = Subprocesses(memory_mib=256)
    await made.start()
    return made


async def test_work_runs_in_another_process_and_its_errors_come_back(subprocesses):
    assert await start(subprocesses, "a", os.getpid) != os.getpid()
    with pytest.raises(ZeroDivisionError):
        await start(subprocesses, "a", partial(divmod, 1, 0))


async def test_outdated_or_cancelled_work_is_killed(subprocesses, tmp_path):
    changed = []
    outdated = start(subprocesses, "a", forever(tmp_path, "outdated"), lambda: bool(changed))
    cancelled = start(subprocesses, "a", forever(tmp_path, "cancelled"))
    pids = [await pid_in(tmp_path / name) for name in ("outdated", "cancelled")]
    changed.append(True)
    cancelled.cancel()
    with pytest.raises(WorkOutdated):
        await outdated
    assert [await has_ended(pid) for pid in pids] == [True, True]


async def test_a_namespace_with_endless_work_holds_up_only_itself_and_loses_its_priority(
    subprocesses, tmp_path
):
    slow = [start(subprocesses, "slow", forever(tmp_path, str(number))) for number in range(10)]
    pid = await pid_in(tmp_path / "0")
    own = start(subprocesses, "slow", os.getpid)
    assert await start(subprocesses, "quick", partial(divmod, 7, 2)) == (3, 1)
    while os.getpriority(os.PRIO_PROCESS, pid) != 19:
        await asyncio.sleep(0.05)
    assert (own.done(), len(os.listdir(tmp_path))) == (False, 4)  # noqa: PTH208
    for task in slow:
        task.cancel()
    assert await own


async def test_work_that_takes_too_long_is_stopped(subprocesses, monkeypatch):
    monkeypatch.setattr(module, "TIME_LIMIT_SECONDS", 0.2)
    with pytest.raises(OverLimit, match=r"took more than 0\.2 s"):
        await start(subprocesses, "a", partial(time.sleep, 3600))


@pytest.mark.parametrize("source", [f"b'x' * {300 * MIB}", "import os; os.abort()"])
async def test_work_that_needs_too_much_memory_or_crashes_is_stopped(subprocesses, source):
    with pytest.raises(OverLimit, match=r"controller\.planningMemoryMiB is 256"):
        await start(subprocesses, "a", python(source))


async def test_when_memory_runs_out_the_namespace_that_uses_most_pays(subprocesses, tmp_path):
    modest = start(subprocesses, "modest", forever(tmp_path, "modest", mib=110))
    await pid_in(tmp_path / "modest")
    greedy = [start(subprocesses, "greedy", forever(tmp_path, str(number), mib=80)) for number in range(2)]
    (stopped,), (left,) = await asyncio.wait(greedy, return_when=asyncio.FIRST_COMPLETED)
    assert (type(stopped.exception()), modest.done()) == (OverLimit, False)
    for task in (modest, left):
        task.cancel()
    await asyncio.wait([modest, left])


async def test_a_stream_is_parsed_there_and_a_result_that_would_be_huge_here_is_refused():
    async def chunks(count):
        for part in (b"[", b"{}," * count, b"{}]"):
            yield part

    subprocesses = Subprocesses(memory_mib=1024)
    assert await subprocesses.read("a", json.loads, chunks(2)) == [{}, {}, {}]
    with pytest.raises(OverLimit, match="its result would take more than 128 MiB"):
        await subprocesses.read("a", json.loads, chunks(2_000_000))
