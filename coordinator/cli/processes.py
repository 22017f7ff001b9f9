"""Run one command as several processes, which start and end together."""

import os
import signal
import threading
from contextlib import suppress

import click


def fork(count: int) -> int | None:
    """Return each child's number in that child. In the parent, return None once all have ended.

    The parent passes SIGTERM and SIGINT on. When one child ends it stops the others, and it exits
    with the first failure's status. With a count of 1 there is no child.
    """
    if count == 1:
        return 0
    (parent_gone, parent_alive), children = os.pipe(), set[int]()
    passed_on = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)
    try:
        for number in range(count):
            if not (child := os.fork()):
                os.close(parent_alive)
                os.setpgid(0, 0)  # a signal to the whole group must reach it only once
                threading.Thread(target=_stop_after, args=[parent_gone], daemon=True).start()
                return number
            children.add(child)
        stopping = []

        def pass_on(number: int, _frame: object = None) -> None:
            stopping.append(number)
            for each in list(children):
                with suppress(ProcessLookupError):
                    os.kill(each, number)

        for each in passed_on:
            signal.signal(each, pass_on)
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
    failure = 0
    while children:
        child, status = os.wait()
        children.discard(child)
        code = os.waitstatus_to_exitcode(status)
        failure = failure or (code if code >= 0 else 1)
        if not stopping:
            pass_on(signal.SIGTERM)
    if failure:
        raise click.exceptions.Exit(failure)
    return None


def _stop_after(parent_gone: int) -> None:
    os.read(parent_gone, 1)
    os.kill(os.getpid(), signal.SIGTERM)
