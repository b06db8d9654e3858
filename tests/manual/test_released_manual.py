"""The manual and the examples of release 0.1.0, under that release's own tests, on today's code."""

import shutil
import subprocess
import sys

from support.release import unpack

QUICK_TESTS = [
    "test_docs.py::test_examples_run",
    "test_example_folder.py",
    "test_example_tenants.py",
    "test_examples.py",
    "test_own_pubsub.py",
]


def test_they_run_unchanged(tmp_path):
    unpack(tmp_path)
    shutil.rmtree(tmp_path / "src")
    command = [sys.executable, "-m", "pytest", *QUICK_TESTS, "-k", "not inspector and not the_demo"]
    done = subprocess.run(command, cwd=tmp_path / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
