"""The order of the steps of a suspension."""

from datetime import UTC, datetime

import pytest

from coordinator.controller import names
from coordinator.controller.lifecycle import Step, View, next_step
from coordinator.controller.objects import Metadata, Pod, Sandbox, SandboxSpec
from coordinator.controller.terms import Terms
from coordinator.engine.rules import rows
from coordinator.protocol.enums import Phase
from coordinator.protocol.values import SandboxKey


def view(mode, goal, note=None, pod=None, labels=None):
    """The sandbox was admitted for the pod `first`, with no labels."""
    own = Metadata(
        generation=2,
        finalizers=(names.FINALIZER,),
        annotations={names.SUSPENDED: note} if note else {},
    )
    return View(
        Sandbox(own, SandboxSpec(operating_mode=mode)),
        pod and Pod(Metadata(uid=pod)),
        rows.Sandbox(SandboxKey("agents", "box"), goal, admission=object(), generation="first"),
        Terms(None, None, labels or {}, None, None),
        datetime.now(UTC),
    )


@pytest.mark.parametrize("labels", [{}, {"team": "new"}])
@pytest.mark.parametrize("pod", [None, "first", "second"])
def test_the_sandbox_is_annotated_before_the_cell_suspends_it(pod, labels):
    assert next_step(view("Suspended", Phase.PENDING, None, pod, labels)) is Step.NOTE_SUSPENDING


@pytest.mark.parametrize(
    ("pod", "step"), [(None, Step.SUSPEND), ("first", None), ("second", Step.SUSPEND)]
)
def test_the_cell_suspends_it_once_its_pod_has_ended(pod, step):
    assert next_step(view("Suspended", Phase.PENDING, names.RELEASING, pod)) is step


@pytest.mark.parametrize("goal", [Phase.PENDING, Phase.SUSPENDED])
@pytest.mark.parametrize(("note", "step"), [(None, Step.REVOKE), (names.RELEASING, None)])
def test_only_the_annotation_keeps_the_generation_for_the_next_pod(goal, note, step):
    assert next_step(view("Running", goal, note)) is step
