"""Find Java and Redis on PATH, or fetch them and Kafka into the user's cache."""

import asyncio
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from filelock import AsyncFileLock
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from coordinator.config import CACHE_VARIABLE, MAVEN_VARIABLE
from coordinator.errors import Unavailable

DOWNLOADS_AT_ONCE = 4
DOWNLOAD_ATTEMPTS = 3
DOWNLOAD_TIMEOUT_S = 120


class Program(NamedTuple):
    command: str
    version_flag: str
    version_pattern: str
    oldest_major: int
    package: str
    """The conda-forge package to fetch when PATH has nothing that fits."""


JAVA = Program("java", "-version", r'version "(\d+)', 17, "openjdk==21.0.10")
REDIS = Program("redis-server", "--version", r" v=(\d+)", 7, "redis-server==8.8.0")

_console = Console(stderr=True)


def cache() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).absolute() if chosen else user_cache_path("sandbox-coordinator")


async def find(program: Program) -> Path:
    if (on_path := shutil.which(program.command)) and _is_recent_enough(program, on_path):
        return Path(on_path)
    return await fetch(program.command, program.package)


async def fetch(command: str, package: str) -> Path:
    """Return a command of a pinned conda-forge package, which is installed on first use."""
    prefix = cache() / package.replace("==", "-")
    async with _installing(prefix) as needed:
        if needed:
            await _fetch_package(package, prefix)
    # conda-forge keeps Java under lib/jvm, and links to it from bin only on some platforms.
    places = (prefix / "lib" / "jvm" / "bin" / command, prefix / "bin" / command)
    return next(place for place in places if place.exists() or place is places[-1])


async def kafka_jars() -> Path:
    """Return a folder that holds exactly the pinned jars, each checked against its SHA-256."""
    listing = files(__package__).joinpath("kafka-jars.txt").read_text()
    pins = dict(line.split() for line in listing.splitlines() if not line.startswith("#"))
    folder = cache() / f"kafka-{hashlib.sha256(listing.encode()).hexdigest()[:12]}"
    async with _installing(folder):
        if missing := {jar: sha for jar, sha in pins.items() if not _intact(folder, jar, sha)}:
            await _fetch_jars(missing, folder)
    return folder


def _is_recent_enough(program: Program, path: str) -> bool:
    try:
        run = subprocess.run([path, program.version_flag], capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False
    found = re.search(program.version_pattern, (run.stdout + run.stderr).decode(errors="replace"))
    return found is not None and int(found[1]) >= program.oldest_major


@asynccontextmanager
async def _installing(folder: Path) -> AsyncIterator[bool]:
    """Lock `folder` against other processes, and yield whether it still needs installing."""
    folder.mkdir(parents=True, exist_ok=True)
    async with AsyncFileLock(folder / ".lock"):
        finished = folder / ".finished"
        yield not finished.exists()
        finished.touch()


async def _fetch_package(package: str, prefix: Path) -> None:
    """Install a package. rattler checks every archive against the channel's SHA-256."""
    import rattler

    _console.print(f"Fetching {package} from conda-forge into {prefix}", markup=False)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            [package],
            gateway=rattler.Gateway(cache_dir=cache() / "conda-index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, prefix, cache_dir=cache() / "conda", show_progress=_console.is_terminal
        )
    except Exception as error:  # rattler's errors share no base class
        message = f"cannot fetch {package} from conda-forge ({error}); put it on PATH instead"
        raise Unavailable("download", message) from error


def _jar(folder: Path, coordinates: str) -> Path:
    _, artifact, version = coordinates.split(":")
    return folder / f"{artifact}-{version}.jar"


def _intact(folder: Path, coordinates: str, sha256: str) -> bool:
    jar = _jar(folder, coordinates)
    return jar.exists() and hashlib.sha256(jar.read_bytes()).hexdigest() == sha256


async def _fetch_jars(pins: dict[str, str], folder: Path) -> None:
    _console.print(f"Fetching Apache Kafka from Maven Central into {folder}", markup=False)
    places = asyncio.Semaphore(DOWNLOADS_AT_ONCE)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(*columns, console=_console, disable=not _console.is_terminal) as progress:
        bar = progress.add_task("Kafka's jars", total=len(pins))

        async def fetch(coordinates: str) -> None:
            async with places:
                await asyncio.to_thread(_fetch_jar, coordinates, pins[coordinates], folder)
            progress.advance(bar)

        await asyncio.gather(*map(fetch, pins))


def _fetch_jar(coordinates: str, sha256: str, folder: Path) -> None:
    from jgo.maven import MavenContext

    group, artifact, version = coordinates.split(":")
    mirror = os.environ.get(MAVEN_VARIABLE)
    for _ in range(DOWNLOAD_ATTEMPTS):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            maven = MavenContext(
                repo_cache=Path(scratch),
                remote_repos={"mirror": mirror.rstrip("/")} if mirror else None,
                timeout=DOWNLOAD_TIMEOUT_S,
            )
            try:
                fetched = maven.project(group, artifact).at_version(version).artifact().resolve()
            except (OSError, RuntimeError) as error:
                problem = type(error).__name__  # its text could hold a mirror's password
                continue
            if hashlib.sha256(fetched.read_bytes()).hexdigest() == sha256:
                fetched.replace(_jar(folder, coordinates))
                return
            problem = "its SHA-256 is not the pinned one"
    message = f"cannot fetch {coordinates} ({problem}); {MAVEN_VARIABLE} can name a mirror"
    raise Unavailable("download", message)
