"""Running the `simple-mcp` command as a user does: with pipes, or at a terminal."""

import contextlib
import os
import re
import subprocess
import sysconfig
from pathlib import Path

from .programs import ROOT
from .servers import launch

COMMAND = Path(sysconfig.get_path("scripts"), "simple-mcp" + sysconfig.get_config_var("EXE"))
WORKSHOP = ROOT / "tests" / "targets" / "workshop.py"
EXAMPLES = ROOT / "examples"


def simple_mcp(*arguments, input="", **options):
    """The finished command. Bytes that are not UTF-8 come as lone surrogates."""
    return subprocess.run(
        [COMMAND, *arguments],
        input=input,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        timeout=60,
        **options,
    )


def serving(target, *arguments, **options):
    return launch(COMMAND, "run", target, "--http", "--port", "0", *arguments, **options)


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor = process, descriptor
        self.output, self._seen = b"", 0

    def _read(self):
        try:
            data = os.read(self._descriptor, 65536)
        except OSError:  # Linux says so when the other side has closed.
            data = b""
        self.output += data
        return data

    def expect(self, text):
        while (found := self.output.find(text.encode(), self._seen)) < 0:
            assert self._read(), f"no {text!r} in {self.output!r}"
        self._seen = found + len(text)

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def finish(self):
        while self._read():
            pass
        return self.process.wait(30)

    def screen(self):
        """The lines that a person is left with."""
        lines, column, saved = [""], 0, 0
        for token in re.findall(r"\x1b\[\??\d*\w|\x1b.|.", self.output.decode(), re.S):
            if token == "\n":
                lines.append("")
            elif token == "\r":
                column = 0
            elif token == "\x1b7":
                saved = column
            elif token == "\x1b8":
                column = saved
            elif token == "\x1b[K":
                lines[-1] = lines[-1][:column]
            elif token[0] != "\x1b":
                lines[-1] = lines[-1][:column] + token + lines[-1][column + 1 :]
                column += 1
        return [line for line in lines if line and not line.startswith("noise")]


@contextlib.contextmanager
def at_terminal(*command):
    ours, theirs = os.openpty()
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(ours)
