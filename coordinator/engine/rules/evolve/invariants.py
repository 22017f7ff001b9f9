"""Checks that stop a reader from applying an event that would break a guarantee."""


class BrokenInvariant(Exception):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise BrokenInvariant(otherwise)
