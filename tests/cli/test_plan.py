import pytest

from tests.real.conftest import coordinator_json

CLUSTER = ["plan", "--nodes", "10", "--max-pods", "110", "--reserved", "10", "--replicas", "10"]


@pytest.mark.parametrize(
    ("options", "dedicated", "standby", "shared"),
    [
        ([], 500, 333, 990),
        (["--suspended", "90%"], 909, 476, 9900),
        (["--rollback-headroom", "0.1"], 500, 333, 900),
        (["--nodes", "0"], 0, 0, 0),
    ],
)
def test_pod_budgets(options, dedicated, standby, shared):
    plan = coordinator_json(*CLUSTER, *options)
    assert (plan["dedicated"], plan["standby"], plan["shared"]) == (dedicated, standby, shared)


@pytest.mark.parametrize(
    "options", [["--suspended", "50"], ["--suspended", "1"], ["--reserved", "111"]]
)
def test_an_impossible_number_is_refused_with_its_option(options):
    assert options[0] in coordinator_json(*CLUSTER, *options, code=2)["message"]
