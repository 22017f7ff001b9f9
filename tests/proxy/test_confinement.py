"""The parts of `coordinator run` that need no cell."""

import os
import re
import shutil
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.protocol import claims, fence_claims
from coordinator.proxy.confine import dns, kernel, programs
from coordinator.proxy.confine.programs import Programs
from coordinator.proxy.policy.hosts import Destination


@pytest.mark.parametrize(("place", "header"), [(0, "asm/unistd_64.h"), (1, "asm-generic/unistd.h")])
def test_each_calls_number_is_the_kernels(place, header):
    if place == 0 and kernel.MACHINE != "x86_64":
        pytest.skip("this machine has no headers of x86_64")
    source = f"#include <{header}>\n" + "".join(f"@{n} __NR_{n}\n" for n in kernel.NUMBERS)
    done = subprocess.run(
        ["cc", "-E", "-P", "-D__ARCH_WANT_SYS_CLONE3", "-"],
        input=source,
        capture_output=True,
        text=True,
    )
    found = {name: int(number) for name, number in re.findall(r"@(\w+) (\d+)", done.stdout)}
    assert found == {name: numbers[place] for name, numbers in kernel.NUMBERS.items()}


@pytest.mark.parametrize(
    "name", ["Certificate", "Grant", "Proof", "Receipt", "Activation", "Termination"]
)
def test_the_fences_claims_are_the_protocols(name):
    own, full = getattr(fence_claims, name), getattr(claims, name)
    unread = {"authority", "namespace_uid"}
    assert list(own.__struct_fields__) == [each for each in full.model_fields if each not in unread]
    assert own.TYPE == full.TYPE


@pytest.fixture
def running(tmp_path):
    children = []

    def run(name, extra=b""):
        (file := tmp_path / name).unlink(missing_ok=True)
        file.write_bytes(Path(shutil.which("cat")).read_bytes() + extra)
        file.chmod(0o755)
        children.append(subprocess.Popen(["/usr/bin/curl"], executable=file, stdin=subprocess.PIPE))
        return children[-1].pid

    yield run
    for child in children:
        child.communicate()


def test_a_program_is_its_file_and_the_links_to_it_and_never_its_argv(running, tmp_path):
    (link := tmp_path / "link").symlink_to("tool")
    found = Programs(["-"]).identify([running("tool")], [str(link), "/usr/bin/curl"])
    assert found.names == (str(tmp_path / "tool"), str(link))


def test_a_program_that_was_changed_or_removed_has_no_name(running):
    identify = partial(Programs(["none"]).identify, listed=[])
    assert identify([first := running("tool")]).names
    second = running("tool", b"changed")
    assert "was removed while it ran" in identify([first]).doubt
    assert (identify([second]).names, "has changed" in identify([second]).doubt) == ((), True)


def test_a_listed_link_cannot_be_pointed_at_another_program(running, tmp_path):
    seen, link = Programs(["none"]), tmp_path / "link"
    link.symlink_to("tool")
    assert str(link) in seen.identify([running("tool")], [str(link)]).names
    link.unlink()
    link.symlink_to("other")
    assert not seen.identify([running("other", b"changed")], [str(link)]).names


def test_a_program_that_cannot_be_pinned_has_no_name(running, monkeypatch):
    monkeypatch.setattr(programs, "MAX_PINS", 1)
    assert "pinned already" in Programs(["none"]).identify([running("tool"), os.getpid()], []).doubt


def query(name, kind=1):
    labels = b"".join(bytes([len(each)]) + each for each in name.split(b"."))
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)


async def test_only_a_name_that_the_policy_may_allow_gets_an_address():
    async def may_allow(lookup):
        asked.append((lookup.host, lookup.is_guess))
        return lookup.host == "db.test"

    asked, resolver = [], dns.Resolver(may_allow)
    resolver._search = (".cluster.local",)
    address = ".".join(map(str, (await resolver.answer(query(b"DB.test")))[-4:]))
    assert resolver.named(Destination(address, 5432)) == ("db.test", 5432)
    assert (await resolver.answer(query(b"db.test", kind=28)))[3:8] == b"\x80\0\1\0\0"
    for name in (b"db.test.cluster.local", b"db.test\r\nHost: x"):
        assert (await resolver.answer(query(name)))[3] & 0xF == 3
    assert asked[2:] == [("db.test.cluster.local", True)]


@given(st.binary(max_size=80))
def test_any_question_gives_a_plain_host_or_is_refused(rest):
    try:
        host, _ = dns._question_of(query(b"a")[:12] + rest)
    except ValueError:
        return
    assert re.fullmatch(r"[a-z0-9_.-]*", host)
