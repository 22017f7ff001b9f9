import json
import re
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from coordinator import InvalidInput
from coordinator.cli import coordinator
from coordinator.proxy.policy.globs import Glob
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.policy.targets import Target

REAL = Path(__file__).parents[3] / "shared" / "policies"
REST = {"host": "api.example.com", "port": 443, "protocol": "rest", "enforcement": "enforce"}


def document(*endpoints, **entry):
    entries = {f"e{n}": {"endpoints": [each], **entry} for n, each in enumerate(endpoints)}
    return yaml.safe_dump({"version": 1, "network_policies": entries})


def allow(method, path, **query):
    return {"allow": {"method": method, "path": path, "query": query}}


@pytest.fixture
def cli(tmp_path):
    def run(command, policy, *arguments):
        if not isinstance(policy, Path):
            (tmp_path / "p.yaml").write_bytes(
                policy.encode() if isinstance(policy, str) else policy
            )
            policy = tmp_path / "p.yaml"
        words = ["policy", command, str(policy), *arguments, "--json"]
        done = CliRunner().invoke(coordinator, words, standalone_mode=False, catch_exceptions=False)
        answer = json.loads(done.stdout)
        assert done.return_value == (0 if answer.get("ok", answer.get("allowed")) else 1)
        return answer

    return run


@pytest.fixture
def allowed(cli):
    def decide(policy, *requests):
        """Each is `METHOD /path` on api.example.com, or `METHOD URL`."""
        asked = (re.sub(" /", " https://api.example.com/", each).split() for each in requests)
        return [cli("explain", policy, *each)["allowed"] for each in asked]

    return decide


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("Example.COM", ["example.com", "EXAMPLE.com."], ["a.example.com", "example.com.evil.io"]),
        ("*.example.com", ["a.example.com"], ["example.com", "a.b.example.com", "aexample.com"]),
        ("**.example.com", ["a.example.com", "a.b.example.com"], ["example.com"]),
        ("*-api.example.com", ["eu-api.example.com"], ["api.example.com", "a.b-api.example.com"]),
        ("api.*.example.com", ["api.eu.example.com"], ["api.example.com"]),
        ("bücher.example", ["xn--bcher-kva.example"], ["bucher.example"]),
        ("8.8.8.8", ["8.8.8.8", "[::ffff:8.8.8.8]"], ["8.8.4.4"]),
    ],
)
def test_hosts(allowed, pattern, matching, others):
    policy = document({"host": pattern, "ports": [443, 8443]})
    requests = [f"GET https://{host}:8443" for host in matching + others]
    assert allowed(policy, *requests) == [True] * len(matching) + [False] * len(others)
    assert allowed(policy, f"GET http://{matching[0]}") == [False]


@pytest.mark.parametrize(("access", "count"), [("read-only", 3), ("read-write", 6), ("full", 8)])
def test_presets(allowed, access, count):
    methods = ["get", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE", "PROPFIND"]
    found = allowed(document(REST | {"access": access}), *(f"{m} /" for m in methods))
    assert found == [True] * count + [False] * (8 - count)


def test_paths_and_methods(allowed):
    rules = [allow("GET", "/repos/**"), allow("post", "/a/*/b"), allow("*", "/**/info/refs*")]
    policy = document(REST | {"rules": rules})
    assert all(allowed(policy, "HEAD /repos/a/b", "POST /a/x/b", "PUT /x/y/info/refs.txt"))
    assert not any(
        allowed(policy, "GET /repos", "GET /repos/../x", "POST /a/x/y/b", "PUT /repos/a")
    )


def test_a_deny_wins_however_the_path_is_spelled_and_whichever_entry_allows(cli, allowed):
    denies = [{"method": "GET", "path": "/admin/**"}, {"method": "*", "path": "/@me"}]
    narrow = REST | {"access": "read-only", "deny_rules": denies}
    policy = document(REST | {"access": "full"}, narrow, {"host": REST["host"], "port": 443})
    spellings = ["/admin/x", "//admin//x", "/%61dmin/x", "/a/../admin/./x", "/admin;v=1/x"]
    spellings += [
        "/a/%2e%2e/admin/x",
        "/a/..;/admin/x",
        "/admin%2Fx",
        "/a%5C..%5Cadmin/x",
        "/%40me",
    ]
    assert not any(allowed(policy, "HEAD /admin/x", *(f"GET {path}" for path in spellings)))
    assert all(allowed(policy, "DELETE /admin/x", "GET /administrator"))
    denied = cli("explain", policy, "GET", "https://api.example.com/admin/x")
    assert (denied["rule"], denied["error"]) == (
        "network_policies.e1.endpoints.0.deny_rules.0",
        "policy_denied",
    )
    assert "e2.endpoints.0 is not inspected" in cli("check", policy)["notes"][0]


def test_an_allow_needs_every_repeated_value_and_a_deny_only_one(allowed):
    rules = [allow("GET", "/a", tag={"any": ["x-*", "y"]}), allow("GET", "/b")]
    denies = [{"method": "GET", "path": "/b", "query": {"force": "t*"}}]
    policy = document(REST | {"rules": rules, "deny_rules": denies})
    assert all(allowed(policy, "GET /a?tag=x-1&tag=y&other", "GET /b", "GET /b?force=no"))
    assert not any(allowed(policy, "GET /a", "GET /a?tag=y&tag=z", "GET /a?tag=x-1.2"))
    assert not any(allowed(policy, "GET /b?force=no&force=true", "GET /b?%66orce=t.1"))


def test_the_most_specific_endpoint_decides(allowed):
    policy = document(REST | {"access": "full"}, REST | {"access": "read-only", "path": "/v1/**"})
    assert allowed(policy, "POST /v2", "POST /v1", "POST /v1/x", "GET /v1/x") == [1, 0, 0, 1]
    assert allowed(document(REST | {"access": "full", "path": "/v1/**"}), "GET /v2") == [False]


def test_audit_is_the_default_and_forwards_a_violation_but_opens_no_other_host(cli, allowed):
    policy = document(
        {"host": REST["host"], "port": 443, "protocol": "rest", "access": "read-only"}
    )
    found = [cli("explain", policy, m, "https://api.example.com/") for m in ("GET", "POST")]
    assert [(each["allowed"], each["audited"]) for each in found] == [(True, False), (True, True)]
    assert not any(allowed(policy, "GET https://example.com/", "GET /a%2Fb"))


def test_an_encoded_slash_needs_leave_and_never_hides_dots(allowed):
    policy = document(REST | {"rules": [allow("GET", "/*")], "allow_encoded_slash": True})
    assert allowed(policy, "GET /@types%2fnode", "GET /a%2F..%2Fb", "GET /a/b") == [1, 0, 0]


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "169.254.169.254", "0.0.0.0", "::1", "::ffff:7f00:1"]
)
def test_no_policy_opens_a_blocked_address(cli, host):
    url = f"http://[{host}]/" if ":" in host else f"http://{host}/"
    assert (
        cli("explain", document({"host": host, "port": 80}), "GET", url)["error"] == "ssrf_denied"
    )


@pytest.mark.parametrize(
    ("endpoint", "field"),
    [
        (
            REST | {"protocol": "graphql", "rules": [{"allow": {"operation_type": "query"}}]},
            "protocol",
        ),
        (REST | {"access": "full", "tls": "skip"}, "tls"),
        (REST | {"access": "full", "credential_signing": "sigv4"}, "credential_signing"),
        ({"host": "a.example", "port": 443, "access": "read-only"}, "access"),
        ({"allowed_ips": ["10.0.0.0/8"], "port": 443}, "host"),
    ],
)
def test_what_cannot_be_enforced_is_named_and_then_nothing_is_allowed(cli, endpoint, field):
    policy = document(endpoint, {"host": "fine.example", "port": 443})
    [problem] = cli("check", policy)["problems"]
    assert problem["field"] == f"network_policies.e0.endpoints.0.{field}"
    assert not cli("explain", policy, "GET", "https://fine.example/")["allowed"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (document({"host": "*.com", "port": 1}), "host: a wildcard needs three labels"),
        (document({"host": "a.**.com", "port": 1}), "** can only be the whole first label"),
        (document({"host": "a.com"}), "port: give either"),
        (document({"host": "a.com", "port": 70000}), "port: Input should be less"),
        (document({"host": "a.com", "port": 1, "enforcment": "x"}), "did you mean enforcement?"),
        (document(REST), "needs either access or rules"),
        (document(REST | {"access": "full", "rules": [allow("GET", "/")]}), "either access or"),
        (document(REST | {"rules": [allow("GET", "/", blank=None)]}), "query.blank"),
        ("version: 1\nversion: 1\n", "p:2: version: this key is given twice"),
        ("version: 2\n", "p:1: version"),
        ("version: 1\nnetwork_policy:\n", "did you mean network_policies?"),
        ("version: 1\nprocess: " + "[" * 50 + "]" * 50, "deep"),
    ],
)
def test_a_mistake_is_named(text, cause):
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        Policy(text.encode(), "p", ignore_binaries=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_reads_the_same_as_windows_saves_it(allowed, encoding):
    saved = document(REST | {"access": "read-only"}, name="café").replace("\n", "\r\n")
    assert allowed(saved.encode(encoding), "GET /", "PUT /") == [True, False]


@pytest.mark.parametrize(
    ("name", "binaries", "others", "allowed_url"),
    [
        ("governance-interceptor", 1, [], "https://api-1.example.com/x"),
        ("middleware-content-guard", 2, ["network_middlewares.prototype-content-guard"], None),
        ("policy-advisor", 0, [], "https://api.anthropic.com/v1"),
        ("prover-testdata", 1, [], "https://api.github.com/zen"),
        ("quickstart", 1, [], "https://api.github.com/zen"),
        ("supervisor-network-testdata", 4, [], "https://github.com/a/b/info/refs"),
        ("transparent-tcp-redis", 1, [], "http://redis.openshell.demo:6379"),
    ],
)
def test_each_of_openshells_own_files_is_enforced_or_says_why_not(
    cli, name, binaries, others, allowed_url
):
    if not (file := REAL / f"{name}.yaml").exists():
        pytest.skip("OpenShell's policy files are not beside this checkout")
    strict = [problem["field"] for problem in cli("check", file)["problems"]]
    assert sum(field.endswith(".binaries") for field in strict) == binaries
    assert [p["field"] for p in cli("check", file, "--ignore-binaries")["problems"]] == others
    for url, expected in ((allowed_url, True), ("https://httpbin.org/anything", False)):
        assert (
            not url or cli("explain", file, "GET", url, "--ignore-binaries")["allowed"] == expected
        )


PARTS = st.lists(st.sampled_from(["a", "b", "ab", ""]), max_size=7)


@given(st.lists(st.sampled_from(["a", "b", "*", "a*", "**"]), max_size=6), PARTS)
def test_a_glob_agrees_with_a_regular_expression(pattern, parts):
    pieces = ("(/[^/]*)+" if p == "**" else "/" + p.replace("*", "[^/]*") for p in pattern)
    expected = re.fullmatch("".join(pieces), "".join(f"/{part}" for part in parts))
    assert Glob(pattern).matches(parts) == bool(expected)


@given(st.lists(st.sampled_from(["/", ".", "%2e", "%25", "%2f", ";", "a", "%41", "\\", "é"])))
def test_a_canonical_path_is_its_own_canonical_form(pieces):
    try:
        target = Target.parse("/" + "".join(pieces))
    except ValueError:
        return
    assert Target.parse(target.path) == target
    assert not {".", ".."} & {*target.segments}
    assert "//" not in target.path
