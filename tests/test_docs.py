"""The docs that need no server. `real/test_docs.py` runs the rest."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator.cli import coordinator
from coordinator.config import read_config
from coordinator.protocol import declaration as d
from coordinator.protocol.enums import Cause, Reason
from coordinator.protocol.timing import Timing
from coordinator.proxy.credentials.providers import Providers
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor.settings import Settings
from tests.contract import references

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = sorted({*ROOT.glob("*.md"), *MANUAL, *ROOT.glob("[a-z]*/README.md")})


def text_of(*pages):
    return "".join((ROOT / "docs" / page).read_text() for page in pages)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\(([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in anchors, link


def test_the_guides_test_passes():
    [code] = blocks("docs/guides/supervisor.md", "python")
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_sample_configuration_and_the_timing_table_show_the_defaults(tmp_path):
    [sample] = blocks("docs/reference/configuration.md", "toml")
    (tmp_path / "c.toml").write_text(sample)
    assert read_config(tmp_path / "c.toml", {}).timing == Timing()
    page = (ROOT / "docs/reference/configuration.md").read_text()
    shown = {name: "None" if value is None else f"{value:,}" for name, value in Timing()}
    assert [name for name, value in shown.items() if f"| `{name}` | {value} |" not in page] == []


def test_the_other_samples_load(tmp_path):
    [secured], [observed] = (
        blocks("docs/guides/security.md", "toml"),
        blocks("docs/reference/telemetry.md", "toml"),
    )
    head = blocks("docs/reference/configuration.md", "toml")[0].partition("[cells]")[0]
    (file := tmp_path / "sample").write_text(head + secured + observed)
    assert read_config(file, {}).redis.password_file == tmp_path / "redis-password"
    for kind, sample in zip(
        (Providers, Settings), blocks("docs/reference/proxy.md", "yaml"), strict=True
    ):
        file.write_text(sample)
        assert kind.read(file).version == 1


def test_the_contents_list_every_page_and_the_manual_every_command():
    index, results = (
        (ROOT / "docs" / p).read_text() for p in ("README.md", "reference/results.md")
    )
    names = {str(page.relative_to(ROOT / "docs")) for page in MANUAL} - {"README.md"}
    assert [name for name in names if f"({name})" not in index] == []
    assert [name for name in coordinator.commands if f"`{name}" not in results] == []


def test_the_generated_references_have_not_drifted():
    drifted = [path.name for path, text in references.pages().items() if path.read_text() != text]
    assert drifted == [], "run `make schemas`"


def test_every_refusal_and_cause_is_documented():
    page = text_of("reference/protocol.md", "concepts/placement.md")
    assert [word for word in (*Reason, *Cause) if f"`{word}`" not in page] == []


def test_every_field_of_a_declaration_is_documented():
    page = text_of("reference/cell-file.md", "concepts/placement.md", "guides/tenants.md")
    models = (d.DeclaredPool, d.DeclaredAuthority, d.WorkspaceTerms, d.Quota)
    assert [name for model in models for name in model.model_fields if f"`{name}" not in page] == []


@pytest.mark.parametrize(
    ("right", "wrong", "told"),
    [
        ("key: GITHUB_TOKEN", "key: github-token", "key: must be a name such as API_TOKEN"),
        ("path: /repos", "path: repos", "path: must be a path that starts with /"),
    ],
)
def test_a_mistake_in_a_sample_is_told_in_words(tmp_path, right, wrong, told):
    (file := tmp_path / "sample").write_text(
        blocks("docs/reference/proxy.md", "yaml")[0].replace(right, wrong)
    )
    with pytest.raises(ValueError, match=told):
        Providers.read(file)


@pytest.mark.parametrize("page", ["policy.md", "proxy-protocols.md"])
def test_each_sample_policy_can_be_enforced(page):
    [sample] = blocks(f"docs/reference/{page}", "yaml")
    assert Policy(sample.encode(), "sample", ignore_binaries=False).problems(confined=False) == {}
