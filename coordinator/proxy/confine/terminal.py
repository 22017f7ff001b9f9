"""Lend the runtime's terminal to the agent while it runs, as a shell does for a job."""

import os
import signal
from contextlib import suppress


class Terminal:
    def __init__(self) -> None:
        self.exists = self.is_lent = False
        self._group: int | None = None
        with suppress(OSError):
            os.close(os.open("/dev/tty", os.O_RDONLY))
            self.exists = True
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # the runtime logs from the background
            self.is_lent = os.tcgetpgrp(0) == os.getpgrp()

    def take_back(self) -> None:
        """A frozen agent cannot act on Ctrl-C, so the runtime must get it."""
        with suppress(OSError):
            if self.is_lent and (group := os.tcgetpgrp(0)) != os.getpgrp():
                self._group = group
                os.tcsetpgrp(0, os.getpgrp())

    def lend_again(self) -> None:
        group, self._group = self._group, None
        with suppress(OSError):
            if group is not None:
                os.tcsetpgrp(0, group)
