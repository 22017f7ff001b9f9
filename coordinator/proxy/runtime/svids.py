"""Keep the sandbox's SPIFFE identity token (a JWT-SVID) current."""

import asyncio
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from coordinator import InvalidInput
from coordinator.files import read_limited
from coordinator.proxy.wire.messages import MAX_TOKEN_CHARS
from coordinator.proxy.wire.streams import log

FETCH_S, RETRY_S = 10.0, 1.0
LONGEST_RETRY_S = 30.0
_FETCH = sys.executable, "-I", "-Wignore", str(Path(__file__).with_name("fetch_svid.py"))


def read_token(file: Path) -> str | None:
    with suppress(InvalidInput, UnicodeDecodeError):  # its issuer may not have written it yet
        return read_limited(file, MAX_TOKEN_CHARS, "the token").decode().strip()
    return None


class SvidSource:
    """This one has none."""

    may_change = False

    def current(self) -> str | None:
        return None

    async def start(self) -> None:
        """Try once to get the first."""

    async def run(self) -> None:
        """Renew it."""


class SvidFile(SvidSource):
    may_change = True

    def __init__(self, file: Path) -> None:
        self._file = file

    def current(self) -> str | None:
        return read_token(self._file)


class WorkloadApi(SvidSource):
    """A child process makes each call, because gRPC would double the runtime's memory for good."""

    may_change = True

    def __init__(self, socket: Path, audience: str) -> None:
        self._command = *_FETCH, f"unix://{socket.absolute()}", audience
        self._svid, self._expires_at, self._failures = "", 0.0, 0

    def current(self) -> str | None:
        return self._svid if time.time() < self._expires_at else None

    async def start(self) -> None:
        child = await asyncio.create_subprocess_exec(
            *self._command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True
        )
        try:
            async with asyncio.timeout(FETCH_S):
                answer, complaint = await child.communicate()
        except TimeoutError:
            answer, complaint = b"", b"it does not answer"
        finally:
            with suppress(ProcessLookupError):
                child.kill()
        if child.returncode == 0 and len(answer) <= MAX_TOKEN_CHARS:
            self._svid, expiry = answer.decode().split()
            self._expires_at, self._failures = float(expiry), 0
            return
        if not self._failures:
            cause = complaint.decode(errors="replace").strip()[-300:] or "its SVID is too large"
            log.warning("the Workload API gave no SVID: %r", cause)
        self._failures += 1

    async def run(self) -> None:
        """Ask again when half of the time that is left has passed, by the wall clock."""
        while True:
            now = time.time()
            backoff_s = min(RETRY_S * self._failures, LONGEST_RETRY_S)
            due_at = now + max(backoff_s or (self._expires_at - now) / 2, RETRY_S)
            while time.time() < due_at:  # noqa: ASYNC110  # a paused sandbox's timers stand still
                await asyncio.sleep(RETRY_S)
            await self.start()
