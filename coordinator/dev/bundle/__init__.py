"""Build a folder from which `coordinator run` and `runtime` start in any Linux image.

It holds this interpreter, its libraries and glibc's loader, so it needs nothing of the image but
/proc and somewhere to write the CA bundle.
"""

import compileall
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

import coordinator
from coordinator import InvalidInput

DISTRIBUTIONS = (
    *("asyncssh", "cachetools", "click", "cryptography", "msgspec", "pynacl", "uvloop"),
    # These read a configuration file, and print an error.
    *("msgpack", "pydantic", "pydantic-settings", "pyyaml", "rich", "tomlkit"),
    "spiffe",
)
_LOADED_AT_EVERY_START = [
    "coordinator",
    "asyncssh",
    "cachetools",
    "click",
    "cryptography",
    "msgspec",
    "nacl",
    "uvloop",
]
_NOT_NEEDED = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "test", "config-*", "ensurepip", "idlelib", "lib2to3"),
    *("tkinter", "_tkinter*", "turtledemo", "_test*", "*.opt-?.pyc", "sitecustomize.py"),
)


def build(folder: Path) -> Path:
    """Return the bundle's `coordinator`. The folder must not exist yet."""
    if missing := [name for name in ("cc", "ldd") if not shutil.which(name)]:
        raise InvalidInput(f"building a runtime bundle needs {missing[0]}")
    if folder.exists():
        raise InvalidInput(f"{folder} exists; remove it first")
    library = folder / "lib"
    standard = library / f"python{sysconfig.get_python_version()}"
    shutil.copytree(sysconfig.get_path("stdlib"), standard, ignore=_NOT_NEEDED)
    _copy_packages(packages := standard / "site-packages")
    # Debian's interpreter looks in dist-packages alone.
    (standard / "dist-packages").symlink_to(packages.name)
    shutil.copy2(interpreter := Path(sys.executable).resolve(), library / "interpreter")
    for name, path in dict(_shared_libraries([interpreter, *standard.rglob("*.so")])).items():
        if not path.resolve().is_relative_to(folder.resolve()):
            shutil.copy2(path, library / name)
    for name in _LOADED_AT_EVERY_START:  # the bundle is mounted read-only
        compileall.compile_dir(packages / name, quiet=2)
    (programs := folder / "bin").mkdir()
    source = Path(__file__).with_name("launcher.c")
    subprocess.run(["cc", "-static", "-Os", "-s", "-o", programs / "python", source], check=True)
    shutil.copy2(programs / "python", programs / "coordinator")
    for each in (folder, *folder.rglob("*")):
        each.chmod(0o755 if each.is_dir() or each.stat().st_mode & 0o100 else 0o644)
    return programs / "coordinator"


def _copy_packages(packages: Path) -> None:
    shutil.copytree(Path(coordinator.__file__).parent, packages / "coordinator")
    own = metadata.distribution("sandbox-coordinator")
    for each in (own, *_with_dependencies(DISTRIBUTIONS)):
        for file in each.files or ():
            is_wanted = file.name == "METADATA" if each is own else ".." not in file.parts
            if is_wanted and Path(source := str(file.locate())).is_file():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, packages / file)


def _with_dependencies(names: Iterable[str]) -> Iterable[metadata.Distribution]:
    """A dependency that is not installed is for another platform."""
    found: dict[str, metadata.Distribution] = {}
    waiting = [*map(metadata.distribution, names)]
    while waiting:
        if (each := waiting.pop()).name not in found:
            found[each.name] = each
            needs = (text for text in each.requires or () if "extra" not in text.partition(";")[2])
            for text in needs:
                waiting += metadata.distributions(name=re.split(r"[^\w.-]", text)[0])
    return found.values()


def _shared_libraries(programs: Iterable[Path]) -> Iterator[tuple[str, Path]]:
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    for name, path in re.findall(r"^\t(?:(\S+) => )?(/.*) \(0x", listed, re.MULTILINE):
        yield name or "ld.so", Path(path)
