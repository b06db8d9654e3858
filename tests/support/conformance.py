"""Running the official conformance suite."""

import re
import subprocess
import tempfile

from .programs import NODE_PROJECT, ROOT, node_environment

FIXTURES = ROOT / "tests" / "conformance" / "server.py"
# How many scenarios each revision requires.
REQUIRED = {"2025-11-25": 30, "2026-07-28": 37}


def required_scenarios_passed(url, revision):
    environment = node_environment()
    command = ["conformance", "server", "--url", url, "--requirements", revision]
    with tempfile.TemporaryDirectory() as scratch:
        run = subprocess.run(command, env=environment, cwd=scratch, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr
    package = NODE_PROJECT / "node_modules/@modelcontextprotocol/conformance"
    listing = (package / "requirements" / f"{revision}.yaml").read_text()
    required = re.findall(r"- (\S+)", re.search(r"^server:\n((?:  - .*\n)+)", listing, re.M)[1])
    passed = re.findall(r"^✓ (\S+): [1-9]\d* passed, 0 failed", run.stdout, re.M)
    return len(set(required) & set(passed))
