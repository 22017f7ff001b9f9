from pathlib import Path

import yaml

POD = Path(__file__).parents[2] / "deploy" / "sandbox.yaml"


def test_the_agent_trusts_the_proxys_root_and_the_public_ones():
    spec = next(yaml.safe_load_all(POD.read_text()))["spec"]
    [agent], joining = spec["containers"], spec["initContainers"][-1]
    variables = {each["name"]: each["value"] for each in agent["env"]}
    _, *sources, _, joined = joining["command"][-1].split()
    assert sources == [variables["NODE_EXTRA_CA_CERTS"], "/etc/ssl/certs/ca-certificates.crt"]
    assert variables["SSL_CERT_FILE"] == variables["CURL_CA_BUNDLE"] == joined
    for container in (agent, joining):
        mounted = {Path(each["mountPath"]) for each in container["volumeMounts"]}
        assert {Path(sources[0]).parent, Path(joined).parent} <= mounted
