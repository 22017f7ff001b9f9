"""Build and run the load generator, which is in Go so that it costs less than what it measures."""

import asyncio
import json
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.servers import CHECKOUT


@cache
def program() -> str:
    if shutil.which("go") is None:
        raise SystemExit("The proxy's benchmarks need Go 1.22 or later on the PATH.")
    built = str(CHECKOUT / "build" / "load")
    build = "go", "build", "-buildvcs=false", "-o", built
    subprocess.run(build, cwd=Path(__file__).with_name("load"), check=True)
    return built


class Way(NamedTuple):
    """One way to the upstream."""

    target: str
    roots: Path
    token: str
    proxy: str = ""

    async def measure(self, mode: str, seconds: float, count: int = 1) -> list[float]:
        """`load/main.go` says what each mode gives."""
        options = {"target": self.target, "pem": self.roots, "token": self.token}
        options |= {"proxy": self.proxy, "for": f"{seconds}s", "count": count}
        words = [f"-{name}={value}" for name, value in options.items()]
        child = await asyncio.create_subprocess_exec(
            program(), *words, mode, stdout=subprocess.PIPE
        )
        printed, _ = await child.communicate()
        if child.returncode:
            raise RuntimeError(f"the load generator failed in {mode}, through {self.proxy!r}")
        found: list[float] = json.loads(printed)
        return found
