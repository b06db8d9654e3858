"""Tasks under the official suite and the official client: on one node, and round robin on three."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.clusters import running_cluster
from support.messages import text_of
from support.programs import NODE_PROJECT, ROOT, node_environment
from support.servers import launch

FIXTURES = ROOT / "tests" / "targets" / "task_fixtures.py"
# How many checks each has. The suite always skips a tenth, `status-notifications`.
SCENARIOS = {
    "lifecycle": 9,
    "wire-fields": 4,
    "capability-negotiation": 5,
    "request-state-removal": 3,
    "mrtr-input": 4,
    "request-headers": 5,
    "dispatch-and-envelope": 9,
    "required-task-error": 3,
    "mrtr-composition": 2,
}


@pytest.fixture(scope="module", params=["one node", "three nodes"])
def url(request):
    if request.param == "three nodes":
        with running_cluster(FIXTURES) as cluster:
            yield cluster.url
    else:
        with launch(FIXTURES, 0) as server:
            yield server.url
        assert "Traceback" not in "".join(server.log)


def test_every_scenario_passes_and_skips_no_check(url, tmp_path):
    options = {"env": node_environment(), "cwd": tmp_path, "capture_output": True, "text": True}

    def statuses(name):
        command = [
            "conformance",
            "server",
            "--url",
            url,
            "--scenario",
            f"tasks-{name}",
            "--verbose",
        ]
        run = subprocess.run(command, **options)
        assert run.returncode == 0, run.stdout + run.stderr
        return re.findall(r'^    "status": "([A-Z]+)"', run.stdout, re.M)

    with ThreadPoolExecutor(4) as pool:
        found = dict(zip(SCENARIOS, pool.map(statuses, SCENARIOS), strict=True))
    assert found == {name: ["SUCCESS"] * count for name, count in SCENARIOS.items()}


def test_the_official_client_completes_a_task_with_a_question(url):
    command = ["node", NODE_PROJECT / "task-client.js", url]
    seen = json.loads(subprocess.check_output(command, env=node_environment(), timeout=60))
    assert {"tools/call", "tasks/get", "tasks/update"} <= set(seen["methods"])
    assert seen["questions"] == ["Delete notes.txt?"]
    assert text_of(seen["result"]) == "Deleted notes.txt"
