"""Finding and fetching the servers, against a mirror on loopback."""

import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from coordinator import Unavailable
from coordinator.dev.local import programs


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    jar = tmp_path / "mirror/org/example/thing/1.0/thing-1.0.jar"
    jar.parent.mkdir(parents=True)
    jar.write_bytes(b"the real jar")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("COORDINATOR_MAVEN_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("COORDINATOR_CACHE", str(tmp_path / "cache"))
        digest = hashlib.sha256(jar.read_bytes()).hexdigest()
        (tmp_path / "kafka-jars.txt").write_text(f"org.example:thing:1.0 {digest}\n")
        monkeypatch.setattr(programs, "files", lambda _: tmp_path)
        yield jar
        server.shutdown()


async def test_a_damaged_jar_is_fetched_again_and_a_whole_one_is_not(mirror):
    cached = await programs.kafka_jars() / mirror.name
    cached.write_bytes(b"cut sho")
    await programs.kafka_jars()
    mirror.unlink()
    assert (await programs.kafka_jars() / mirror.name).read_bytes() == b"the real jar"


async def test_a_jar_with_another_checksum_is_never_kept(mirror):
    mirror.write_bytes(b"something else")
    with pytest.raises(Unavailable, match="SHA-256"):
        await programs.kafka_jars()
    assert list(programs.cache().rglob("*.jar")) == []


@pytest.mark.parametrize(
    ("program", "says", "fits"),
    [
        (programs.JAVA, 'openjdk version "17.0.15" 2025-04-15', True),
        (programs.JAVA, 'openjdk version "25" 2025-09-16', True),
        (programs.JAVA, 'java version "1.8.0_392"', False),
        (programs.JAVA, "Unable to locate a Java Runtime.", False),
        (programs.REDIS, "Redis server v=7.0.15 sha=00000000:0", True),
        (programs.REDIS, "Redis server v=6.0.16 sha=00000000:0", False),
    ],
)
async def test_a_program_on_path_is_used_only_if_it_fits(
    program, says, fits, tmp_path, monkeypatch
):
    fetched = []

    async def fetch(package, prefix):
        fetched.append(package)

    on_path = tmp_path / program.command
    on_path.write_text(f"#!/bin/sh\necho '{says}' >&2\n")
    on_path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("COORDINATOR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(programs, "_fetch_package", fetch)
    found = [await programs.find(program) for _ in range(2)]
    assert (found == [on_path] * 2, fetched) == (fits, [] if fits else [program.package])
