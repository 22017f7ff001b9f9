import re

import pytest

from coordinator.dev.local.stack import Stack
from tests.real.test_docs import run_session
from tests.test_docs import ROOT, blocks

PAGE = "docs/guides/runbooks.md"
BEFORE, AFTER, *REHEARSALS = blocks(PAGE, "sh")
TITLES = re.findall(r"^## (.+)", (ROOT / PAGE).read_text(), re.MULTILINE)
ENDS_WITH = {
    "Rolling upgrade": ("two", 2),
    "Rotating a key": ("one", 1),
    "A compromised key": ("two", 2),
    "Loss of Redis": ("one", 1),
    "Loss of Kafka": ("one", 1),
    "A halted cell": ("one", (2 << 40) + 1),
    "Canary migration and rollback": ("one", 3),
    "Adding cells": ("one", 1),
}
"""The owner of both sandboxes, and their epoch."""


@pytest.mark.deploy
@pytest.mark.parametrize(
    ("title", "rehearsal"), list(zip(TITLES, REHEARSALS, strict=True)), ids=TITLES
)
def test_a_runbook_leaves_a_healthy_cell(tmp_path, title, rehearsal):
    try:
        printed = run_session(BEFORE + rehearsal + AFTER, tmp_path)
    finally:
        Stack(tmp_path / "drill").down(0)
    rows = [line.split() for line in printed.splitlines()[-2:]]
    assert [(row[3], row[4], int(row[5])) for row in rows] == [("active", *ENDS_WITH[title])] * 2
