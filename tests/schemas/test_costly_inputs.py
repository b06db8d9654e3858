"""Small inputs that could cost gigabytes or hours. Each runs in a process with little memory."""

import subprocess
import sys

import pytest
from support.programs import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_gets_one_error_in_little_memory():
    """A cost that is not linear would also meet the test's time-out."""
    program = ROOT / "tests" / "targets" / "costly.py"
    done = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
