"""The scenario that replaces every process under agents' traffic."""

import pytest

from tests.real.conftest import coordinator_json


@pytest.mark.timeout(480)
@pytest.mark.long
def test_a_rolling_deploy_fails_no_request(tmp_path):
    done = coordinator_json("chaos", "run", "--scenario", "rolling-deploy", cwd=tmp_path)
    assert (done["ok"], done["faults"], done["failed_requests"]) == (True, 10, 0)
    assert done["requests"] > 100
