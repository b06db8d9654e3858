"""The official conformance suite, against one node."""

import json
import subprocess

import pytest
from support.conformance import FIXTURES, REQUIRED, required_scenarios_passed
from support.programs import node_environment
from support.servers import launch


@pytest.mark.parametrize("revision", REQUIRED)
def test_every_required_scenario_passes(revision):
    with launch(FIXTURES, 0) as server:
        assert required_scenarios_passed(server.url, revision) == REQUIRED[revision]
    assert "Traceback" not in "".join(server.log)


@pytest.fixture(scope="module")
def url():
    with launch(FIXTURES, 0) as server:
        yield server.url


@pytest.mark.parametrize(
    ("scenario", "count"),
    [
        ("sep-2640-skills-enumeration", 32),
        ("sep-2640-skills-manifest", 6),
        ("sep-2640-skills-directory", 7),
        ("json-schema-2020-12", 8),
    ],
)
def test_an_optional_scenario_passes_with_no_check_skipped(url, scenario, count, tmp_path):
    command = ["conformance", "server", "--url", url, "--scenario", scenario, "-o", tmp_path]
    run = subprocess.run(command, env=node_environment(), capture_output=True, text=True)
    [report] = tmp_path.glob("*/checks.json")
    statuses = [check["status"] for check in json.loads(report.read_text())]
    assert statuses == ["SUCCESS"] * count, run.stdout + run.stderr
