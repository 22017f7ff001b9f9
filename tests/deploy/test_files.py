"""What needs only Helm and promtool."""

import json
import tomllib

import pytest
import yaml

from tests.deploy.tools import DEPLOY, EXAMPLE, render, run, sandbox_example

pytestmark = pytest.mark.deploy

ALERTS = DEPLOY / "monitoring" / "alerts.yaml"
HEALTHY = {
    'coordinator_leading{cell="a"}': "1x30",
    'coordinator_pool_saturation{cell="a",pool="dedicated"}': "1x30",
    'coordinator_pool_replicas{cell="a",pool="dedicated"}': "5x30",
    'coordinator_pool_sandboxes{cell="a",pool="dedicated",phase="active"}': "5x30",
    'coordinator_recoveries_total{cell="a",outcome="recovered"}': "0+1x30",
}
FIRING = {
    "CellHasNoLeader": {'coordinator_leading{cell="b"}': "1x5"},
    "RecoveryFailed": {'coordinator_recoveries_total{cell="a",outcome="failed"}': "_x25 1x5"},
    "PoolDegraded": {'coordinator_pool_degraded{cell="a",pool="p"}': "1x30"},
    "PoolNearlyFull": {'coordinator_pool_saturation{cell="a",pool="p"}': "0.9x30"},
    "LaneIsBehind": {'coordinator_lane_lag{cell="a",lane="commands"}': "5000x30"},
    "RedisIsBehind": {'coordinator_projection_lag{cell="a"}': "0+40x30"},
    "RevocationsAreSlow": {
        f'coordinator_revocation_lag_seconds_bucket{{cell="a",le="{le}"}}': values
        for le, values in (("5", "0x30"), ("15", "0+1x30"), ("+Inf", "0+1x30"))
    },
    "RefusesSenders": {'coordinator_refusals_total{cell="a",reason="unknown_key"}': "0+1x30"},
    "HasNoLeaderAtAll": None,
}


async def test_each_alert_fires_for_its_own_cause_alone_and_every_panel_parses(tmp_path):
    def case(series, *firing):
        found = [{"labels": f'{{alertname="Coordinator{name}"}}', "value": 1} for name in firing]
        asked = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m"}
        given = [{"series": name, "values": values} for name, values in series.items()]
        asked["exp_samples"] = found
        return {"interval": "1m", "input_series": given, "promql_expr_test": [asked]}

    [group] = yaml.safe_load(ALERTS.read_text())["groups"]
    assert {rule["alert"].removeprefix("Coordinator") for rule in group["rules"]} == set(FIRING)
    cases = [case(HEALTHY), *(case(HEALTHY | s if s else {}, name) for name, s in FIRING.items())]
    (tmp_path / "cases").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": cases}))
    await run("promtool", "test", "rules", tmp_path / "cases")

    text = ALERTS.with_name("dashboard.json").read_text().replace("$__rate_interval", "5m")
    queries = [each["expr"] for panel in json.loads(text)["panels"] for each in panel["targets"]]
    rules = [{"record": f"panel:{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "panels").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    await run("promtool", "check", "rules", tmp_path / "panels")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"config": {"root_key": ""}}, "config.root_key is required"),
        ({"config": {"redis": {"url": "redis://:secret@redis"}}}, "password_file"),
        ({"networkPolicy": {"servers": []}}, "networkPolicy.servers must allow"),
        ({"credentials": {"enabled": False, "address": "lender:8443"}}, "networkPolicy.lenders"),
        ({"pools": {"acme": {"placement": "tenant"}}}, "placement"),
        ({"pools": {"acme": {"replica": 9}}}, "replica"),
        ({"image": {"pullSecrets": ["registry"]}}, "pullSecrets"),
        (
            {
                "bootstrap": {"enabled": True},
                "config": {"root_key": ""},
                "pools": {"acme": {"secret": ""}},
            },
            "pool-acme needs a secret, for the files",
        ),
        (
            {"pools": {"acme-dedicated": {"sandboxes": [{"workspace": "a", "sandbox": 7}]}}},
            "string",
        ),
    ],
)
async def test_the_chart_names_a_mistake(values, complaint):
    with pytest.raises(AssertionError, match=complaint):
        await render(values)


async def test_every_pod_is_under_a_policy_and_only_supervisors_reach_out():
    rendered, (sandbox, its_policy) = await render({}), sandbox_example()
    policies = [each["spec"] for each in (*rendered, its_policy) if each["kind"] == "NetworkPolicy"]
    pods = [each["spec"]["template"] for each in rendered if "template" in each.get("spec", {})]
    for labels in (pod["metadata"]["labels"] for pod in (*pods, sandbox)):
        [own] = [p for p in policies if p["podSelector"]["matchLabels"].items() <= labels.items()]
        role = labels["sandbox-coordinator/role"]
        assert own["policyTypes"] == ["Ingress", "Egress"]
        assert ("ipBlock" in str(own), "egress" in own) == (role == "supervisor", role != "sandbox")
    [agent], volumes = sandbox["spec"]["containers"], sandbox["spec"]["volumes"]
    secrets = {volume["name"] for volume in volumes if "secret" in volume}
    assert secrets - {mount["name"] for mount in agent["volumeMounts"]} == secrets != set()


async def test_each_component_is_its_own_user_to_sentinel():
    watched = {"sentinels": "sentinel:26379", "sentinel_password_file": "redis-password"}
    rendered = await render({"config": {"redis": watched}})
    files = [each["data"]["coordinator.toml"] for each in rendered if each["kind"] == "ConfigMap"]
    sections = [tomllib.loads(file)["redis"] for file in files]
    users = {(each["username"], each["sentinel_username"]) for each in sections}
    pools = yaml.safe_load((DEPLOY.parent / "examples" / "cell.yaml").read_text())["pools"]
    replicas = [f"replica.{pool}" for pool in pools]
    assert users == {(user, user) for user in ("worker", "api", "auditor", *replicas)}


async def test_supervisors_and_the_credential_service_may_be_in_different_releases():
    peer = [{"podSelector": {"matchLabels": {"app.kubernetes.io/instance": "other"}}}]
    rules = {"lenders": [{"to": peer}], "borrowers": [{"from": peer}]}
    rendered = await render({"networkPolicy": rules})
    policies = {x["metadata"]["name"]: x["spec"] for x in rendered if x["kind"] == "NetworkPolicy"}
    assert [n for n, p in policies.items() if {"to": peer} in p["egress"]] == ["cell-supervisor"]
    assert [n for n, p in policies.items() if {"from": peer} in p["ingress"]] == [
        "cell-credentials"
    ]


async def test_the_api_uses_tls_unless_it_is_waived():
    async def api_section(values):
        rendered = {(x["kind"], x["metadata"]["name"]): x for x in await render(values)}
        return tomllib.loads(rendered["ConfigMap", "cell-api"]["data"]["coordinator.toml"]).get(
            "api"
        )

    assert "api" not in yaml.safe_load(EXAMPLE.read_text())
    assert await api_section({}) == {"cert_file": "api.crt", "key_file": "api.key"}
    assert await api_section({"api": {"tls": False}}) is None
    blank = "--values", EXAMPLE, "--set", "api.tls=null"
    assert "tls" in (await run("helm", "template", DEPLOY / "chart", *blank, check=False)).stderr
