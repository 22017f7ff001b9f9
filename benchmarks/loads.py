"""Load generators: closed-loop, open-loop at a fixed rate, and one call at a time."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from itertools import cycle

from benchmarks.system import System, run_and_wait

CALLERS = 256
QUIET_S = 0.03
Work = Callable[[], Awaitable[object]]


async def for_each(
    names: Iterable[str], work: Callable[[str], Awaitable[object]], callers: int = CALLERS
) -> None:
    left = iter(names)

    async def caller() -> None:
        for name in left:
            await work(name)

    await asyncio.gather(*(caller() for _ in range(callers)))


async def admit(system: System, prefix: str, number: int) -> list[str]:
    names = [f"{prefix}-{n:07}" for n in range(number)]
    await for_each(names, partial(run_and_wait, system, system.admit))
    return names


async def top_rate(system: System, names: Sequence[str], seconds: float) -> tuple[int, float]:
    """Return the cycles done and the seconds taken. No two callers share a sandbox."""
    done, began = 0, time.perf_counter()

    async def caller(own: Sequence[str]) -> None:
        nonlocal done
        for name in cycle(own):
            if time.perf_counter() - began > seconds:
                return
            await run_and_wait(system, system.suspend, name)
            await run_and_wait(system, system.resume, name)
            done += 1

    await asyncio.gather(*(caller(names[n::CALLERS]) for n in range(min(CALLERS, len(names)))))
    return done, time.perf_counter() - began


async def at_rate(per_second: float, seconds: float, work: Work) -> list[float]:
    """Start `work` at random times that average the rate, and time each from when it was due.

    So a stall counts against every arrival that it delays.
    """
    times: list[float] = []
    gaps, due = random.Random(0), time.perf_counter()

    async def timed(since: float) -> None:
        await work()
        times.append(time.perf_counter() - since)

    async with asyncio.TaskGroup() as group:
        for _ in range(max(round(per_second * seconds), 1)):
            due += gaps.expovariate(per_second)
            if (early_s := due - time.perf_counter()) > 0:
                await asyncio.sleep(early_s)
                # Timers tick by the millisecond, which is no delay of the system's.
                since = min(time.perf_counter(), due + 0.001)
            else:
                since = due
            group.create_task(timed(since))
    return times


async def one_at_a_time(seconds: float, work: Work, undo: Work | None = None) -> list[float]:
    """Time `work` on a system that has nothing else to do."""
    times, end = list[float](), time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        if undo is not None:
            await undo()
        await asyncio.sleep(QUIET_S)
        began = time.perf_counter()
        await work()
        times.append(time.perf_counter() - began)
    return times


async def idle_wakes(system: System, name: str, seconds: float) -> list[float]:
    """Time resumes on an idle system. The sandbox starts and ends suspended."""
    resume = partial(run_and_wait, system, system.resume, name)
    suspend = partial(run_and_wait, system, system.suspend, name)
    await resume()
    times = await one_at_a_time(seconds, resume, suspend)
    await suspend()
    return times


async def wakes(
    system: System, names: Sequence[str], per_second: float, seconds: float
) -> list[float]:
    """Time resumes at a fixed rate. Each is suspended again at once, so it is a whole cycle."""
    suspended, active = asyncio.Queue[str](), system.sandboxes.active.intersection(names)
    await for_each(active, partial(run_and_wait, system, system.suspend))
    for name in names:
        suspended.put_nowait(name)

    async def suspend(name: str) -> None:
        await run_and_wait(system, system.suspend, name)
        suspended.put_nowait(name)

    async def wake() -> None:
        name = await suspended.get()
        await run_and_wait(system, system.resume, name)
        afterwards.create_task(suspend(name))

    async with asyncio.TaskGroup() as afterwards:
        return await at_rate(per_second, seconds, wake)
