"""The `coordinator` command, which here also runs a full garbage collection on SIGUSR1.

A full collection is too rare to wait for, and its pause is the longest that a large cell can have.
"""

import gc
import signal

from coordinator.cli import main

if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, lambda *_: gc.collect())
    main()
