"""Log lines that are about one cell."""

import logging
from collections.abc import MutableMapping
from typing import Any

log = logging.getLogger("coordinator.worker")


class CellLog(logging.LoggerAdapter[logging.Logger]):
    """Starts each line with the cell's name, and sets `cell` on its record for the JSON format."""

    def __init__(self, cell: str) -> None:
        super().__init__(log)
        self._cell = cell

    def process(
        self, msg: Any, kwargs: MutableMapping[str, Any]
    ) -> tuple[Any, MutableMapping[str, Any]]:
        extra = {**kwargs.get("extra", {}), "cell": self._cell}
        return f"cell {self._cell}: {msg}", {**kwargs, "extra": extra}
