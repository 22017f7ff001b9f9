"""The parts of a policy that only a runtime which runs the agent itself can enforce.

They are read apart from the rest, because a sandbox with a sidecar accepts anything in them.
"""

import json
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from coordinator.proxy.file_models import Entries, FileModel, Items, Pattern
from coordinator.proxy.policy.globs import Glob, StepBudget, check_syntax
from coordinator.proxy.policy.matchers import has_wildcard
from coordinator.proxy.wire.messages import Confinement

MAX_PATHS = 256
MAX_BINARIES = 256
MAX_PATH_BYTES = 32 * 1024
"""For all of a policy's files together, and again for its binaries."""


def _check_path(text: str) -> str:
    path = PurePosixPath("/" + text.lstrip("/"))
    if not text.startswith("/") or ".." in path.parts or not text.isprintable():
        raise ValueError("must be an absolute path, with no .. and no control character")
    return str(path)


def _check_literal(path: str) -> str:
    if "*" in path:
        raise ValueError("is not a pattern; a folder covers all that is below it")
    return path


def _check_writable(path: str) -> str:
    if path == "/":
        raise ValueError("/ may not be writable")
    return path


def _check_glob(path: str) -> str:
    check_syntax(path, "/")
    return path


def _account(given: Any) -> Any:
    if str(given).isascii() and str(given).isdecimal() and 0 < int(given) < 2**32 - 1:
        return int(given)
    if given != "sandbox":
        raise ValueError("must be sandbox, or a number other than 0")
    return given


def _require_few(paths: Iterable[str], most: int, field: str) -> None:
    if len(listed := list(paths)) > most or len(json.dumps(listed)) > MAX_PATH_BYTES:
        raise ValueError(f"{field}: at most {most} paths, of {MAX_PATH_BYTES} bytes in all")


AbsolutePath = Annotated[Pattern, AfterValidator(_check_path)]
LiteralPath = Annotated[AbsolutePath, AfterValidator(_check_literal)]
Account = Annotated[int | str, BeforeValidator(_account)]


class Filesystem(FileModel):
    include_workdir: bool = False
    read_only: Items[LiteralPath] = ()
    read_write: Items[Annotated[LiteralPath, AfterValidator(_check_writable)]] = ()


class Landlock(FileModel):
    compatibility: Literal["best_effort", "hard_requirement"] | None = None


class Process(FileModel):
    run_as_user: Account | None = None
    run_as_group: Account | None = None


class Binary(FileModel):
    path: Annotated[AbsolutePath, AfterValidator(_check_glob)]


class _Entry(FileModel):
    model_config = ConfigDict(extra="ignore")

    binaries: Items[Binary] = ()


class ConfinedSections(FileModel):
    model_config = ConfigDict(extra="ignore")

    network_policies: Entries[str, _Entry] = Field(default_factory=dict)
    filesystem_policy: Filesystem | None = None
    landlock: Landlock = Landlock()
    process: Process = Process()

    @model_validator(mode="after")
    def _limit_paths(self) -> Self:
        files = self.filesystem_policy or Filesystem()
        _require_few(files.read_only + files.read_write, MAX_PATHS, "filesystem_policy")
        _require_few(self.binaries(), MAX_BINARIES, "network_policies")
        return self

    def binaries(self) -> set[str]:
        return {each.path for entry in self.network_policies.values() for each in entry.binaries}

    def confinement(self) -> Confinement:
        files = self.filesystem_policy
        return Confinement(
            read_only=None if files is None else tuple(sorted(set(files.read_only))),
            read_write=() if files is None else tuple(sorted(set(files.read_write))),
            include_workdir=files is None or files.include_workdir,
            compatibility=self.landlock.compatibility,
            user=self.process.run_as_user,
            group=self.process.run_as_group,
        )


class Binaries:
    """Says which of a policy's entries list a program."""

    def __init__(self, sections: ConfinedSections) -> None:
        paths, entries = sections.binaries(), sections.network_policies.items()
        self._globs = {path: Glob(path, "/") for path in paths if has_wildcard(path)}
        self._listed = {key: {each.path for each in entry.binaries} for key, entry in entries}
        self.exact = tuple(sorted(paths - self._globs.keys()))

    def lists(self, entry: str, names: Iterable[str], budget: StepBudget) -> bool:
        listed = self._listed[entry]
        budget.spend(len(listed))
        globs = [self._globs[path] for path in listed if path in self._globs]
        return any(
            name in listed or any(glob.matches(name, budget) for glob in globs) for name in names
        )
