"""The official conformance suite, against one node."""

import pytest
from support.conformance import FIXTURES, REQUIRED, required_scenarios_passed
from support.servers import launch


@pytest.mark.parametrize("revision", REQUIRED)
def test_every_required_scenario_passes(revision):
    with launch(FIXTURES, 0) as server:
        assert required_scenarios_passed(server.url, revision) == REQUIRED[revision]
    assert "Traceback" not in "".join(server.log)
