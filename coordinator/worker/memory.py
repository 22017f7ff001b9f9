"""Give freed memory back to the operating system."""

import ctypes


def release_free_memory() -> None:
    """Return the heap's free pages, which glibc otherwise keeps and fills with small objects.

    Each copy of the state would then need new memory, and a worker's size would rise in steps.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
