"""Run the CLI in a process that is forked after its imports, which are most of a short command.

The docs' sessions, the demos and the start-up tests run the real executable.
"""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from coordinator.cli import main

PRELOADED = ("acl", "apply", "audit", "doctor", "init", "key", "local", "replica", "sandbox")
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, *(f"coordinator.cli.{name}" for name in PRELOADED)])


def run(arguments, environment, cwd, timeout):
    with TemporaryDirectory() as folder:
        outputs = [Path(folder) / name for name in ("out", "err")]
        child = FORKS.Process(target=_main, args=(arguments, environment, cwd, outputs))
        child.start()
        child.join(timeout)
        if child.exitcode is None:
            child.kill()
            raise subprocess.TimeoutExpired(arguments, timeout)
        return subprocess.CompletedProcess(arguments, child.exitcode, *map(Path.read_text, outputs))


def _main(arguments, environment, cwd, outputs):
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["coordinator", *arguments]
    main()
