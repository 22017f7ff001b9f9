"""No object that the API server accepts may stop the controller."""

import json
from datetime import UTC, datetime

import pytest

from coordinator.controller.decoding import decode
from coordinator.controller.objects import Sandbox, SandboxPolicy, SandboxSpec
from coordinator.controller.policies import verdict


def nested(depth):
    return '{"]\\"}":[' * depth + "]}" * depth


def test_a_part_that_is_too_deep_to_parse_leaves_the_rest_readable():
    text = json.dumps({"metadata": {"managedFields": "X", "name": "{[", "uid": "kept"}})
    own = decode(text.replace('"X"', nested(50_000)).encode(), Sandbox).metadata
    assert (own.name, own.uid) == ("{[", "kept")


@pytest.mark.parametrize("depth", [40, 300, 490, 700, 4_900, 50_000])
def test_a_policy_that_is_too_deep_is_invalid(depth):
    middleware = {"middleware": "m", "config": "X", "endpoints": {"include": ["a.example"]}}
    spec = {"version": 1, "network_middlewares": {"a": middleware}}
    text = json.dumps({"metadata": {}, "spec": spec})
    shallow, deep = (text.replace('"X"', nested(each)).encode() for each in (1, depth))
    assert verdict(decode(shallow, SandboxPolicy).document) == ("Valid", "")
    assert verdict(decode(deep, SandboxPolicy).document)[0] == "Invalid"


@pytest.mark.parametrize(
    ("text", "has_passed"),
    [
        ("2999-01-01t00:00:00.123456789z", False),
        ("9999-12-31T23:59:59Z", False),
        ("2001-01-01T00:00:00+05:30", True),
        ("0000-01-01T00:00:00Z", True),
        ("0001-01-01T00:00:00+01:00", True),
    ],
)
def test_every_shutdown_time_has_passed_or_not(text, has_passed):
    spec = decode(json.dumps({"shutdownTime": text}).encode(), SandboxSpec)
    assert (spec.shutdown_time < datetime.now(UTC)) == has_passed
