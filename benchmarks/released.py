"""An install of the released commit, for comparisons and for tests of upgrading."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks.servers import CHECKOUT

RELEASED = "5786042fa4bc6e29da2681183f2785b0efcab5da"


def install(folder: Path) -> Path:
    """Return the `PYTHONPATH` under which Python runs that commit, from outside the checkout."""
    archive = subprocess.check_output(["git", "archive", RELEASED], cwd=CHECKOUT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "source", filter="data")
    options = "--quiet", "--no-deps", "--no-build-isolation", "--target", "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "./source"], cwd=folder, check=True
    )
    return folder / "site"
