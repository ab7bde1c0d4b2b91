"""Runs work whose cost a tenant controls, such as planning, away from the leader's event loop.

The leader must renew its Lease and serve the other tenants meanwhile. So each call gets a new process,
which can be killed, and calls from different namespaces never wait for each other. Instead, a process
that runs for long loses its CPU priority, and if memory runs out the namespace that uses the most loses one.
"""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import pickle
import re
import resource
import socket
import time
import traceback
import tracemalloc
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

# A plan is given up after this long, which includes the wait for the namespace's turn.
TIME_LIMIT_SECONDS = 600
# A namespace may have this many plans, this many replies being read, and this many threads at once.
_AT_ONCE = {"plan": 4, "read": 4, "thread": 1}
_CHECK_SECONDS = 0.1
_FULL_PRIORITY_SECONDS = 1
_LOWEST_PRIORITY = 19
# The leader keeps what is read from a reply, so that is limited too. Plans have the planner's limits.
_MAX_RESULT_MIB = 128
_MIB = 2**20

T = TypeVar("T")


class OverLimit(Exception):
    """The work went over a limit. The text says which, in words that can follow "it was stopped, as"."""


class WorkOutdated(Exception):
    """The work was cancelled, because its input has changed."""


class Subprocesses:
    def __init__(self, memory_mib: int) -> None:
        """`memory_mib` is the most that all of the processes may use together."""
        self._memory_mib = memory_mib
        # A server imports these once and forks each process, so that one starts in milliseconds.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["highspy", "rlplacement.controller.app"])
        # The bytes that each running process uses, by namespace.
        self._memory: dict[str, Counter[BaseProcess]] = defaultdict(Counter)
        self._turns: dict[tuple[str, str], asyncio.Semaphore] = {}

    async def start(self) -> None:
        """The first process waits for the server's imports, which must not happen on the event loop."""
        await asyncio.to_thread(self._context.Process(daemon=True).start)

    async def plan(self, namespace: str, work: Callable[[], T], is_outdated: Callable[[], bool]) -> T:
        """Returns `work()`, which must be picklable. It is cancelled as soon as `is_outdated()` is true."""
        try:
            async with asyncio.timeout(TIME_LIMIT_SECONDS), self._turn("plan", namespace):
                return await self._run(namespace, work, None, is_outdated)
        except TimeoutError:
            raise OverLimit(f"it took more than {TIME_LIMIT_SECONDS} s") from None

    async def read(self, namespace: str, parse: Callable[[bytes], T], chunks: AsyncIterator[bytes]) -> T:
        """Returns `parse` of all the chunks, which pass through this process without being kept."""
        async with self._turn("read", namespace):
            return await self._run(namespace, parse, chunks, lambda: False)

    async def in_thread(self, namespace: str, work: Callable[..., T], *arguments: object) -> T:
        """Work that only takes time in proportion to a stored plan or a reply needs no process of its own."""
        async with self._turn("thread", namespace):
            return await asyncio.to_thread(work, *arguments)

    def _turn(self, kind: str, namespace: str) -> asyncio.Semaphore:
        return self._turns.setdefault((kind, namespace), asyncio.Semaphore(_AT_ONCE[kind]))

    async def _run(
        self,
        namespace: str,
        work: Callable[..., T],
        chunks: AsyncIterator[bytes] | None,
        is_outdated: Callable[[], bool],
    ) -> T:
        request = await self.in_thread(namespace, pickle.dumps, (work, chunks is not None))
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = self._context.Process(target=_serve, args=(theirs, self._memory_mib), daemon=True)
                process.start()
            exchange, began = asyncio.create_task(_exchange(ours, request, chunks)), time.monotonic()
            try:
                while not (await asyncio.wait([exchange], timeout=_CHECK_SECONDS))[0]:
                    if is_outdated():
                        raise WorkOutdated
                    self._enforce_limits(namespace, process, time.monotonic() - began)
            finally:
                del self._memory[namespace][process]
                _kill(process)
                exchange.cancel()
                await asyncio.wait([exchange])
        try:
            answer: T | Exception = await self.in_thread(namespace, pickle.loads, exchange.result())
        except (ConnectionError, EOFError, pickle.UnpicklingError):
            answer = MemoryError()
        if isinstance(answer, MemoryError):
            limit = f"controller.planningMemoryMiB is {self._memory_mib}"
            raise OverLimit(f"its process ran out of memory or was killed ({limit})")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _enforce_limits(self, namespace: str, process: BaseProcess, seconds: float) -> None:
        if seconds > _FULL_PRIORITY_SECONDS and process.pid and process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, process.pid, _LOWEST_PRIORITY)
        self._memory[namespace][process] = _bytes_in(f"/proc/{process.pid}/smaps_rollup", "Private_Dirty")
        if sum(each.total() for each in self._memory.values()) > self._memory_mib * _MIB:
            greediest = max(self._memory.values(), key=Counter.total)
            ((largest, _),) = greediest.most_common(1)
            del greediest[largest]
            _kill(largest)


async def _exchange(connection: socket.socket, request: bytes, chunks: AsyncIterator[bytes] | None) -> Any:
    loop, answer = asyncio.get_running_loop(), bytearray()
    connection.setblocking(False)
    await loop.sock_sendall(connection, request)
    if chunks:
        async for chunk in chunks:
            await loop.sock_sendall(connection, chunk)
    connection.shutdown(socket.SHUT_WR)
    while part := await loop.sock_recv(connection, _MIB):
        answer += part
    return answer


def _kill(process: BaseProcess) -> None:
    # The id of a process that has ended may belong to another by now.
    if process.is_alive():
        process.kill()


def _bytes_in(proc_file: str, field: str) -> int:
    """Reads one of the kernel's figures about a process. It is 0 once the process has ended."""
    with contextlib.suppress(OSError):
        if match := re.search(rf"{field}:\s*(\d+) kB", Path(proc_file).read_text()):
            return int(match[1]) * 1024
    return 0


def _serve(connection: socket.socket, memory_mib: int) -> None:
    """Runs in the child. The kernel's limits hold even if the leader is too busy to check, or is gone."""
    memory = _bytes_in("/proc/self/status", "VmData") + memory_mib * _MIB
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (TIME_LIMIT_SECONDS, TIME_LIMIT_SECONDS))
    # A collection would copy the pages that are shared with the server, and planning makes few cycles.
    gc.freeze()
    gc.set_threshold(500_000)
    with connection.makefile("rb") as stream:
        try:
            work, reads_stream = pickle.load(stream)
            answer = pickle.dumps(work(stream.read()) if reads_stream else work())
            if reads_stream:
                _check_size_when_loaded(answer)
        except Exception as error:
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
            answer = pickle.dumps(error)
    connection.sendall(answer)


def _check_size_when_loaded(answer: bytes) -> None:
    """Measures what the leader would need to load the answer. One under 1 MiB cannot reach the limit."""
    if len(answer) > _MIB:
        tracemalloc.start()
        pickle.loads(answer)
        if tracemalloc.get_traced_memory()[1] > _MAX_RESULT_MIB * _MIB:
            raise OverLimit(f"its result would take more than {_MAX_RESULT_MIB} MiB")
