"""Release 0.1.0, from git's history."""

import io
import subprocess
import zipfile

from .programs import ROOT, missing, program

RELEASE = "c73372b"


def unpack(directory, folder=""):
    command = [program("git"), "archive", "--format=zip", f"{RELEASE}:{folder}"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing("the history of the repository", "git fetch --unshallow")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(directory)
