import fnmatch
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
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.globs import Glob, StepBudget
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.policy.targets import Target

REAL = Path(__file__).parents[3] / "shared" / "policies"
REST = {"host": "api.example.com", "port": 443, "protocol": "rest"}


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
    assert "e2.endpoints.0 is not inspected" in str(cli("check", policy)["notes"])


def denying(path, method="*", **query):
    rule = {"method": method, "path": path, "query": query}
    return document(REST | {"access": "full", "allow_encoded_slash": True, "deny_rules": [rule]})


def error_of(policy, method, target):
    """Decide one request on api.example.com. Return the refusal's code, or None if it passes."""
    policy = policy if isinstance(policy, Policy) else Policy(policy.encode(), "p", False)
    try:
        policy.route(Destination(REST["host"], 443)).decide(method, Target(target))
    except ProxyError as refusal:
        return refusal.code
    return None


@pytest.mark.parametrize(
    ("rule", "denied", "others"),
    [
        (
            "/admin",
            "/admin/ /admin// //admin /ADMIN /%61dmin /%2561dmin /admin;x=1 /admin%3Bx /;x/admin "
            "/admin. /admin%20 /admin%2F /admin\\ /admin%5c /%2Fadmin /admin%3Fx /admin%23 "
            "/admin/;x /adm%C4%B1n /%EF%BD%81dmin /admin?x",
            "/administrator /admin/x /x/admin /",
        ),
        ("/Admin/", "/admin /admin/", "/admin/x"),
        ("/a/b", "/a%2fb /a%252Fb /a\\b /a;x/b /a//b /a./b", "/ab"),
        ("/@scope%2Fpkg", "/@scope%2fpkg /@scope/pkg /%40scope/pkg", "/@scope"),
        ("/admin/**", "/admin/ /Admin/x /admin%2Fx/y", "/admin /administrator/x"),
        ("/a/**/b", "/a/b /a/x/b /a/x/y/b/", "/a/xb /a"),
        ("/**/secret/**", "/secret/x /a/secret/x", "/a/secret /a/secrets/x"),
        ("/caf%C3%A9", "/caf%c3%a9 /CAF%C3%89 /cafe%CC%81", "/cafe"),
        ("/my%20file", "/my%20file /my+file", "/myfile"),
        ("/v?/[!a-z]*", "/v1/Admin /V1/7", "/v1/admin /v10/7"),
        ("/*.env", "/.env /a.ENV /a.env;.txt", "/a.envy"),
        ("/", "/ // /;x", "/a"),
    ],
)
def test_a_deny_covers_every_spelling_of_its_resource_and_no_other(rule, denied, others):
    policy = Policy(denying(rule).encode(), "p", False)
    assert [t for t in denied.split() if error_of(policy, "POST", t) != "policy_denied"] == []
    assert [t for t in others.split() if error_of(policy, "POST", t)] == []


@pytest.mark.parametrize(
    "target",
    [
        *(
            "/a/../b",
            "/./a",
            "/a/%2e%2E/b",
            "/a/..;/b",
            "/a%2F..%2Fb",
            "/a\\..\\b",
            "/%252e%252e/b",
        ),
        *("/a/..%20/b", "/%E2%80%A5/b", "/%c0%afa", "/%u0061", "/a%00", "/a" * 129),
    ],
)
def test_a_path_that_cannot_be_judged_is_refused(target):
    assert error_of(denying("/admin"), "GET", target) == "malformed_request"


def test_a_deny_covers_every_spelling_of_a_query_and_of_a_host(allowed):
    policy = denying("/a", force="true")
    queries = ["force=TRUE", "FORCE=true", "x=1;force=true", "force[]=true", "force%5B0%5D=true"]
    queries += ["force=%74rue", "force=true+", "force=no&Force=true"]
    assert {error_of(policy, "GET", f"/a?{query}") for query in queries} == {"policy_denied"}
    assert {error_of(policy, "GET", f"/a?{q}") for q in ("force=no", "enforce=true")} == {None}
    assert allowed(denying("/a"), "GET https://API.example.com./a") == [False]
    assert error_of(denying("/a", "DELETE"), "POST", "/a?_method=DELETE") == "policy_denied"


def test_an_allow_must_match_however_the_upstream_reads_the_path(allowed):
    rules = [allow("GET", "/files/*.csv"), allow("GET", "/a/*/b"), allow("GET", "/bucket/**")]
    policy = document(REST | {"rules": [*rules, allow("GET", "/q", tag="y")]})
    assert all(allowed(policy, "GET /bucket/report;v2.csv", "GET /bucket/dir//key"))
    paths = ["/files/key;.csv", "/files/a.csv;x", "/a//b", "/files/a%5Cb.csv", "/FILES/a.csv"]
    paths += ["/bucket;x/a", "/q?TAG=y", "/q?tag=y&tag[]=z", "/q?tag=y&x=1;tag=z"]
    assert not any(allowed(policy, *(f"GET {path}" for path in paths)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (denying("/admin", "ANY"), "method: must be one HTTP method, such as GET; write '*'"),
        (denying("/admin", "GET,POST"), "one HTTP method"),
        (denying("/admin", "CONNECT"), "one HTTP method"),
        (denying("/admin?force=true"), "cannot hold a query"),
        (denying("/admin?force"), "cannot hold a query"),
        (denying("/repos/{owner}/hooks"), "use * for a variable"),
        (denying("/repos/:owner/hooks"), "use * for a variable"),
        (denying("/{admin,root}/**"), "list each alternative"),
        (denying("/admin "), "white space"),
        (denying("/admin//x"), "cannot hold //"),
        (denying("/admin**"), "** must stand alone"),
        (denying("/admin#top"), "fragment"),
        (denying("/admin;v=1"), "servers read ;"),
        (denying("/a/../admin"), ". or .. segment"),
        (denying("/a/%2e/admin"), ". or .. segment"),
        (denying("/100%"), "literal % as %25"),
        (denying("/%ff"), "not UTF-8"),
        (denying("/admin\u200b"), "invisible"),
        (denying("/(admin|root)"), "not a regular expression"),
        (denying("/a\\*"), "backslash"),
        (denying("/[a/b]"), "not closed"),
        (denying("/[^a]"), "[!...]"),
        (denying("/[z-a]"), "backwards"),
        (denying("admin"), "must start with /"),
        (denying("/a", force="{true,1}"), "list each alternative"),
        (denying("/a", q="a%20b"), "after decoding"),
        (denying("/a", **{"f*": "1"}), "no wildcard"),
        (document(REST | {"rules": [allow("GET", "/a%2Fb")]}), "needs allow_encoded_slash"),
        (document(REST | {"rules": [allow("GET", "/v2")], "path": "/v1/**"}), "outside the endpo"),
        (document(REST | {"access": "full", "path": "/v1**"}), "** must stand alone"),
        (document({"host": "10.0.0.010", "port": 1}), "four decimal numbers"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_a_rule_that_cannot_do_what_it_says_is_refused_with_the_cause(text, cause):
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        Policy(text.encode(), "p", ignore_binaries=False)


def test_check_notes_a_deny_that_leaves_out_the_folder_itself(cli):
    [note, last] = cli("check", denying("/admin/**"))["notes"]
    assert last.endswith("e0 has no binaries, so any program may use it; in OpenShell none may")
    assert note.endswith("deny_rules.0 denies /admin/**, which does not cover /admin itself")
    for parent in ("/admin", "/adm*"):
        both = [{"method": "*", "path": path} for path in ("/admin/**", parent)]
        assert cli("check", document(REST | {"access": "full", "deny_rules": both}))["notes"] == [
            last
        ]


def test_an_endpoint_that_is_not_inspected_adds_nothing_to_one_that_is(allowed):
    policy = document({"host": "*.example.com", "port": 443}, REST | {"access": "read-only"})
    assert allowed(policy, "DELETE /db", "GET /db", "DELETE https://b.example.com/") == [0, 1, 1]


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
    assert not any(allowed(policy, "POST /V1/x", "POST //v1/x", "POST /v1;a/x", "POST /v1./x"))
    assert allowed(document(REST | {"access": "full", "path": "/v1/**"}), "GET /v2") == [False]


def test_an_endpoint_enforces_unless_it_says_audit(cli, allowed):
    for policy in (document(REST | {"access": "read-only"}), denying("/db", "DELETE")):
        assert allowed(policy, "DELETE /db", "GET /db") == [False, True]
    policy = document(REST | {"access": "read-only", "enforcement": "audit"})
    assert "only audits" in cli("check", policy)["notes"][0]
    found = [cli("explain", policy, m, "https://api.example.com/") for m in ("GET", "POST")]
    assert [(each["allowed"], each["audited"]) for each in found] == [(True, False), (True, True)]
    assert not any(allowed(policy, "GET https://example.com/", "GET /a%2Fb"))


def test_an_encoded_slash_needs_the_option_and_never_hides_dots(allowed):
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
        (REST | {"protocol": "sql", "rules": [{"allow": {"command": "SELECT"}}]}, "protocol"),
        (REST | {"access": "full", "tls": "skip"}, "tls"),
        (
            REST | {"protocol": "tcp", "websocket_credential_rewrite": True},
            "websocket_credential_rewrite",
        ),
        ({"host": "a.example", "port": 443, "access": "read-only"}, "access"),
        (
            REST
            | {"protocol": "mcp", "access": "full", "mcp": {"allow_all_known_mcp_methods": True}},
            "access",
        ),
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
    assert [p["field"] for p in cli("check", file, "--confined")["problems"]] == others
    for url, expected in ((allowed_url, True), ("https://httpbin.org/anything", False)):
        assert (
            not url or cli("explain", file, "GET", url, "--ignore-binaries")["allowed"] == expected
        )


def test_binaries_choose_the_entries_that_count(cli):
    def reaches(binaries, *programs):
        policy = document(REST | {"access": "full"}, binaries=binaries)
        named = [word for each in programs for word in ("--binary", each)]
        return cli("explain", policy, "GET", "https://api.example.com/", *named)["allowed"]

    listed = [{"path": "/usr/bin/curl"}, {"path": "/opt/**/python3*"}]
    assert reaches(listed, "/usr/bin/curl")
    assert reaches(listed, "/opt/a/bin/python3.12")
    assert reaches(listed, "/bin/wget", "/bin/sh", "/usr/bin/curl")
    assert not reaches(listed, "/tmp/curl")
    assert not reaches(listed, "/opt/python3/evil")
    assert not reaches(listed)
    for nobody in ([], None):
        assert not reaches(nobody, "/usr/bin/curl")
        assert not reaches(nobody)


def test_one_programs_entry_gives_nothing_to_another(cli):
    entries = {
        name: {"endpoints": [REST | {"access": access}], "binaries": [{"path": f"/bin/{name}"}]}
        for name, access in (("git", "full"), ("curl", "read-only"))
    }
    asked = (
        yaml.safe_dump({"version": 1, "network_policies": entries}),
        "PUT",
        "https://api.example.com/",
    )
    assert cli("explain", *asked, "--binary", "/bin/git")["allowed"]
    assert not cli("explain", *asked, "--binary", "/bin/curl")["allowed"]


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ("filesystem_policy: {read_write: [/]}", "/ may not be writable"),
        ("filesystem_policy: {read_write: [//.]}", "/ may not be writable"),
        ("filesystem_policy: {read_only: [usr]}", "must be an absolute path"),
        ("filesystem_policy: {read_only: [/usr/../root]}", "must be an absolute path"),
        ("filesystem_policy: {read_only: ['/usr/**']}", "is not a pattern"),
        ("filesystem_policy: {readonly: [/usr]}", "did you mean read_only?"),
        (f"filesystem_policy: {{read_only: {[f'/{n}' for n in range(257)]}}}", "at most 256 paths"),
        ("landlock: {compatibility: maybe}", "best_effort"),
        ("process: {run_as_user: root}", "must be sandbox, or a number other than 0"),
        ("process: {run_as_group: '0'}", "must be sandbox, or a number other than 0"),
        ("network_policies: {a: {binaries: [{path: curl}]}}", "must be an absolute path"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_in_what_only_run_enforces_stops_only_run(cli, section, cause):
    policy = f"version: 1\n{section}\n"
    assert cli("check", policy, "--ignore-binaries")["ok"]
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        cli("check", policy, "--confined")


PARTS = st.lists(st.sampled_from(["a", "b", "ab", ""]), min_size=1, max_size=7)
PATTERNS = st.lists(st.sampled_from(["a", "b", "*", "a*", "**"]), min_size=1, max_size=6)


@given(PATTERNS, PARTS, st.booleans())
def test_a_glob_agrees_with_a_regular_expression(pattern, parts, optional_middle):
    pieces = ["(/[^/]*)+" if p == "**" else "/" + p.replace("*", "[^/]*") for p in pattern]
    if optional_middle:
        pieces[:-1] = [piece.replace(")+", ")*") for piece in pieces[:-1]]
    path = "".join(f"/{part}" for part in parts)
    glob = Glob("".join(f"/{part}" for part in pattern), "/", optional_middle)
    assert glob.matches(path, StepBudget()) == bool(re.fullmatch("".join(pieces), path))


@given(
    st.lists(st.sampled_from(["a", "b", "*", "?", "[a-b]", "[!a]", "[]*]"]), max_size=8),
    st.text("abc*]", max_size=10),
)
def test_a_glob_with_no_separator_agrees_with_fnmatch(tokens, text):
    pattern = "".join(tokens)
    assert Glob(pattern, None).matches(text, StepBudget()) == fnmatch.fnmatchcase(text, pattern)


@given(st.text("/aZ.-_~@:=,", max_size=12))
def test_a_plain_path_is_read_as_the_general_rules_would_read_it(rest):
    if (target := Target(f"/{rest}"))._is_plain:
        assert (target.readings, target.spellings) == target._paths
