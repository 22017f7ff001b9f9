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

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("*/README.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if not p.parent.name.startswith(".")], ids=lambda p: p.name
)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\(([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [
                heading.lower().replace(" ", "-").replace("'", "") for heading in headings
            ], link


def test_the_guides_test_passes():
    [code] = blocks("docs/supervisor.md", "python")
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_sample_configuration_and_the_timing_table_show_the_defaults(tmp_path):
    [sample] = blocks("docs/operating.md", "toml")
    (tmp_path / "c.toml").write_text(sample)
    assert read_config(tmp_path / "c.toml", {}).timing == Timing()
    page = (ROOT / "docs/operating.md").read_text()
    shown = {name: "None" if value is None else f"{value:,}" for name, value in Timing()}
    assert [name for name, value in shown.items() if f"| `{name}` | {value} |" not in page] == []


def test_the_other_samples_load(tmp_path):
    [secured], [observed] = blocks("docs/security.md", "toml"), blocks("docs/telemetry.md", "toml")
    head = blocks("docs/operating.md", "toml")[0].partition("[cells]")[0]
    (file := tmp_path / "sample").write_text(head + secured + observed)
    assert read_config(file, {}).redis.password_file == tmp_path / "redis-password"
    for kind, sample in zip((Providers, Settings), blocks("docs/proxy.md", "yaml"), strict=True):
        file.write_text(sample)
        assert kind.read(file).version == 1


def test_the_contents_list_every_page_and_the_manual_every_command():
    readme, manual = ((ROOT / page).read_text() for page in ("README.md", "docs/operating.md"))
    contents = readme.partition("## Documentation")[2]
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in contents] == []
    assert [name for name in coordinator.commands if f"`{name}" not in manual] == []


def test_every_refusal_and_cause_is_documented():
    page = (ROOT / "docs/protocol.md").read_text() + (ROOT / "docs/pools.md").read_text()
    assert [word for word in (*Reason, *Cause) if f"`{word}`" not in page] == []


def test_every_field_of_a_declaration_is_documented():
    page = (ROOT / "docs/pools.md").read_text()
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
        blocks("docs/proxy.md", "yaml")[0].replace(right, wrong)
    )
    with pytest.raises(ValueError, match=told):
        Providers.read(file)


def test_the_sample_of_every_protocol_can_be_enforced():
    [sample] = blocks("docs/proxy-protocols.md", "yaml")
    assert Policy(sample.encode(), "sample", ignore_binaries=False).problems(confined=False) == {}
