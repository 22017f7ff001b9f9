import re
from pathlib import Path

import pytest

from coordinator import InvalidInput
from coordinator.sdk.cellfile import CellFile
from coordinator.testing import MemoryCell

EXAMPLE = Path(__file__).parents[2] / "examples" / "cell.yaml"
SAMPLE = EXAMPLE.read_text()


@pytest.fixture
def load(tmp_path):
    def load(text=SAMPLE):
        (tmp_path / "c.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return CellFile(tmp_path / "c.yaml").declaration

    return load


def line_of(text, words):
    return text[: text.index(words)].count("\n") + 1


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.encode("utf-16"),
        "---\n# Zoë's cell\n" + SAMPLE.rstrip(),
        SAMPLE.replace("true", "Yes").replace("2000", '"2000"').replace("10000", "10_000"),
    ],
    ids=["byte-order mark", "CRLF", "UTF-16", "accents", "other spellings"],
)
def test_the_file_reads_the_same_however_it_was_saved(load, saved):
    assert load(saved) == load()


@pytest.mark.parametrize(
    "typed", ["007", "1e3", "1.10", "0x1f", "no", "2026-01-02", "12:30", "café"]
)
def test_an_unquoted_id_stays_as_typed(load, typed):
    text = SAMPLE.replace("007", typed).replace("0b9d3c44-6f1e-4a7a-b2a8-91c5e07d4f36", typed)
    assert load(text).workspaces[typed].namespace_uid == typed


def test_anchors_merges_and_blank_entries_mean_what_they_do_in_yaml(load):
    text = "version: 1\napi_keys:\npools:\n a: &a {failure_budget: 2}\n b: {<<: *a, group: ~}\n c:"
    assert [pool.failure_budget for pool in load(text).pools.values()] == [2, 2, 0]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("failure_budget: 1", "failure_buget: 1", "did you mean failure_budget?"),
        ("sessions: 2000", "sesions: 2000", "did you mean sessions?"),
        ("sessions: 2000", "sessions: many", "valid integer"),
        ("sessions: 2000", "sessions: -1", "greater than or equal to 0"),
        ("placement: node", "placement: nodes", "'gateway-group'"),
        ("when_short: refuse", "standby:  true", "only a dedicated pool"),
        ("when_short: refuse", "failure_budget: 2", "given twice"),
        ("accept_cross_workspace: true", "accept_cross_workspace: false", "must be true"),
        ("outage_grace_ms: 60000", "outage_grace_ms: 1\n    receipts: waived", "must be required"),
        ("  nodes:", "  Nodes:", "lower-case"),
        ("- ed25519:", "- rsa:", "public key"),
        ("    pool: acme", "\tpool: acme", "a tab character"),
        ("group: east", "group: `east`", "cannot start any token: '`'"),
        ("version: 1", "version: 2", "version"),
        ("group: east", 'group: "\\U99999999"', "invalid Unicode character escape"),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_cause(load, old, new, cause):
    text = SAMPLE.replace(old, new, 1)
    with pytest.raises(InvalidInput, match=rf"c\.yaml:{line_of(text, new)}: .*{re.escape(cause)}"):
        load(text)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    "text", ["", "[]", "a: &a [*a]", "a: " + "[" * 9999, LAUGHS, "a: \0", "? [a]\n: b"], ids=len
)
def test_a_file_that_is_no_declaration_is_refused(load, text):
    with pytest.raises(InvalidInput, match=r"c\.yaml"):
        load(text)


def test_many_merges_of_a_large_mapping_are_read_in_one_pass(load):
    keys = ",".join(f"k{n}" for n in range(40_000))
    with pytest.raises(InvalidInput, match="over 200000 values"):
        load(f"version: 1\ne: &e {{}}\nx: {{<<: [{{{keys}}}{',*e' * 40_000}]}}\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 100}]", "8388608 characters"),
        (f"a: &a {'[' * 10}{']' * 10}\nb: {'[' * 10}*a{']' * 10}", "16 deep"),
        (f"? {'k' * 2000}\n: 1", "at most 1024 characters"),
        ("%TAG !a! tag:a\n---\nversion: 1", "%TAG directives"),
        ("version: 1\n---\nversion: 1", "c.yaml:2: expected one document"),
        ("version: !%ff 1", "c.yaml"),
    ],
    ids=["aliased text", "aliased depth", "a long key", "tags", "two documents", "a bad tag"],
)
def test_a_file_beyond_a_limit_is_refused_with_the_limit(load, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        load(text)


async def test_the_example_applies_and_the_cells_own_objection_has_a_line_too(tmp_path):
    text = SAMPLE.replace("pool: everyone", "pool: east")
    (tmp_path / "c.yaml").write_text(text)
    async with MemoryCell() as cell:
        with pytest.raises(InvalidInput, match=f"yaml:{line_of(text, 'pool: east')}: .*group east"):
            await cell.operator.apply(tmp_path / "c.yaml")
        assert len((await cell.operator.describe()).pools) == 1
        await cell.operator.apply(EXAMPLE)
        assert len({pool.placement for pool in (await cell.operator.describe()).pools}) == 5
