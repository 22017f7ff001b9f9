import os
import re
from pathlib import Path

import pytest

from coordinator import Config, InvalidInput, SigningKey
from coordinator.config import read_config
from coordinator.protocol.timing import MAX_LEASE_MS, MIN_LEASE_MS, Timing

SAMPLE = (Path(__file__).parent / "contract/golden/v1/coordinator.toml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(text=SAMPLE, **environment):
        (tmp_path / "c.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_config(tmp_path / "c.toml", environment)

    return load


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.encode("utf-16"),
        "# Zoë's cell\n" + SAMPLE.rstrip(),
    ],
    ids=["byte-order mark", "CRLF", "UTF-16", "accents"],
)
def test_the_file_reads_the_same_however_it_was_saved(load, saved):
    assert load(saved) == load()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("lease_ms", "leese_ms", "unknown key timing.leese_ms; did you mean lease_ms?"),
        ("[redis]", "[redsi]", "unknown key redsi; did you mean redis?"),
        ("version = 1", "version = 2", "version"),
        ("version = 1", "version = ", "line 1"),
        ("127.0.0.1:9092", "127.0.0.1", "kafka.bootstrap: must be host:port"),
        ("redis://", "http://", "redis.url"),
        ("ed25519:", "rsa:", "root_key"),
        ('cell = "default"', 'cell = "other"', "other is not listed"),
        ("default = 0", "default = 0\nsecond = 0", "partition of its own"),
        ("lease_ms = 7000", "lease_ms = 70", "timing.lease_ms"),
        ("lease_ms = 7000", "lease_ms = 12000", "recovery_ms (17000) must exceed 20070"),
        ("heartbeat_ms = 750", "heartbeat_ms = 3000", "at least 5 times heartbeat_ms"),
        ("drift_ms = 70", "drift_ms = 1", "drift_ms (1) must be at least"),
        ("token_ms = 300000", "token_ms = 1000", "token_ms"),
        ("version = 1", "version = 1\nx = " + "[" * 5000, "nested too deeply"),
        ("version = 1", "version = 1\n#" + "x" * 1024 * 1024, "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(load, old, new, named):
    with pytest.raises(InvalidInput, match=re.escape(named)):
        load(SAMPLE.replace(old, new, 1))


@pytest.mark.parametrize("typed", ["7", "1e3", "1_000", "0x1f", "2026-01-02", "1.10"])
def test_an_unquoted_id_that_looks_like_a_number_stays_as_typed(load, typed):
    assert (
        load(SAMPLE.replace('workspace = "default"', f"workspace = {typed} # x")).workspace == typed
    )


@pytest.mark.parametrize("typed", ["007", "1a", "1.2.3"])
def test_an_unquoted_id_that_is_not_toml_is_refused_and_never_misread(load, typed):
    with pytest.raises(InvalidInput, match=r"at line \d+.*text needs quotes"):
        load(SAMPLE.replace('workspace = "default"', f"workspace = {typed}"))
    quoted = SAMPLE.replace('workspace = "default"', f'workspace = "{typed}"')
    assert load(quoted).workspace == typed


def test_an_unquoted_id_in_a_section_stays_as_typed(load):
    config = load(SAMPLE.replace('prefix = "coordinator"', "prefix = 1e3"))
    assert (config.kafka.prefix, config.redis.prefix) == ("1e3", "1e3")


def test_a_bare_port_means_loopback(load):
    assert load(SAMPLE.replace('"127.0.0.1:8420"', "9000")).api.listen == "127.0.0.1:9000"


def test_another_encoding_is_refused_by_line(load):
    with pytest.raises(InvalidInput, match="line 2 is not UTF-8"):
        load(("\n# Zoë\n" + SAMPLE).encode("cp1252"))


def test_the_environment_overrides_the_file(load):
    config = load(
        COORDINATOR_KAFKA__BOOTSTRAP="a:1, b:2",
        COORDINATOR_TIMING__LEASE_MS="6000",
        COORDINATOR_WORKSPACE="007",
        COORDINATOR_SERVICE_HOST="set by Kubernetes",
        COORDINATOR_VERSION="0.1.0",
    )
    assert (config.kafka.bootstrap, config.kafka.prefix) == ("a:1,b:2", "coordinator")
    assert (config.timing.lease_ms, config.workspace) == (6000, "007")


def test_a_wrong_override_names_its_variable(load):
    with pytest.raises(InvalidInput, match="COORDINATOR_KAFKA__BOOTSTRAPS: unknown key"):
        load(COORDINATOR_KAFKA__BOOTSTRAPS="a:1")
    with pytest.raises(InvalidInput, match="COORDINATOR_KAFAK__TLS: unknown key kafak"):
        load(COORDINATOR_KAFAK__TLS="true")
    with pytest.raises(InvalidInput, match=r"COORDINATOR_CELL__X: .* cell is not a section"):
        load(COORDINATOR_CELL__X="1")
    with pytest.raises(InvalidInput, match=r"COORDINATOR_TIMING__LEASE_MS: timing\.lease_ms"):
        load(COORDINATOR_TIMING__LEASE_MS="soon")


def test_a_password_is_in_no_error_and_no_repr(load):
    assert "hunter2" not in repr(load(COORDINATOR_REDIS__URL="redis://:hunter2@host:1"))
    with pytest.raises(InvalidInput) as error:
        load(COORDINATOR_REDIS__URL="redis://:hunter2@host:port")
    assert "hunter2" not in str(error.value)


def test_a_key_is_read_beside_the_file_and_only_if_it_is_private(load, tmp_path, monkeypatch):
    load()
    monkeypatch.setattr(os, "environ", {"COORDINATOR_CONFIG": str(tmp_path / "c.toml")})
    config, key, path = Config.load(), SigningKey.generate(), tmp_path / "keys" / "cell.pem"
    with pytest.raises(InvalidInput, match="cannot read the cell key"):
        config.key("cell")
    path.parent.mkdir()
    path.write_bytes(key.to_pem())
    path.chmod(0o644)
    with pytest.raises(InvalidInput, match="chmod 600"):
        config.key("cell")
    path.chmod(0o600)
    assert config.key("cell").public == key.public
    path.write_text("not a key")
    with pytest.raises(InvalidInput, match="not an unencrypted Ed25519"):
        config.key("cell")


def test_the_other_timings_follow_any_lease_safely():
    default = Timing()
    assert (default.heartbeat_ms, default.activation_ms, default.recovery_ms) == (1500, 3000, None)
    for lease_ms in range(MIN_LEASE_MS, MAX_LEASE_MS + 1, 250):
        assert Timing(lease_ms=lease_ms).heartbeat_ms < lease_ms / 9
