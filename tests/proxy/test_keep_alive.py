"""When a kept HTTP/1.1 connection is closed, which a request must not cross."""

import asyncio
import time
from contextlib import nullcontext
from types import SimpleNamespace

import httpx
import pytest

from coordinator.proxy.supervisor.keep_alive import KeepAlive, Unused

REUSED_FOR_S = httpx.Limits().keepalive_expiry


@pytest.mark.parametrize(
    ("move", "unused_s", "is_closed"),
    [
        (None, 30, False),
        ("planned", REUSED_FOR_S, False),
        ("planned", 7, True),
        ("imminent", 1, True),
    ],
)
async def test_a_move_closes_a_connection_only_once_clients_would_not_reuse_it(
    move, unused_s, is_closed
):
    session = SimpleNamespace(move=move, busy=nullcontext)
    context = SimpleNamespace(session=session, settings=SimpleNamespace(idle_seconds=60))
    socket = SimpleNamespace(used_at=time.monotonic() - unused_s, is_quiet=True)
    with (keep_alive := KeepAlive(context, socket)).in_use():
        pass
    with pytest.raises(Unused if is_closed else TimeoutError):
        await asyncio.wait_for(keep_alive.run(), 0.01)
    assert keep_alive.has_ended == is_closed
