"""`simple-mcp call` and `read`, with pipes and files."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import COMMAND, WORKSHOP, simple_mcp

LEDGERS = Path(WORKSHOP).with_name("ledgers.py")


def call(*arguments, **options):
    return simple_mcp("call", WORKSHOP, *arguments, **options)


def test_values_are_read_by_their_declared_types_and_noise_stays_off_stdout():
    done = call("describe", "count=7", "code=007=世", 'tags=["a"]', "flag=true")
    assert (done.returncode, done.stdout) == (0, "[7, '007=世', ['a'], True]")
    assert done.stderr == "noise at import\nnoise in a tool\n"


def test_a_value_is_not_expanded_as_by_a_shell():
    assert call("describe", "count=1", "code=$PATH").stdout == "[1, '$PATH', None, False]"


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        ("nothing", ""),
        ("data", '{"a":1}'),
        ("data with a stream", '{"type":"text","text":"a\\"b"}'),
        ("only data", '{"type":"text","text":"x"}'),
        ("bytes", "\x00\udcff"),
        ("parts", "a\nb\nx://c"),
    ],
)
def test_each_kind_of_result_is_written_as_it_is(kind, written):
    done = call("returns", f"kind={kind}")
    assert (done.returncode, done.stdout) == (0, written)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["nope"], 1, "Unknown tool: 'nope'"),
        (["describe", "count=many"], 1, "$.count"),
        (["describe", "cont=1"], 1, "Unknown field 'cont'. Valid names:"),
        (["describe", "7"], 2, "An argument is NAME=VALUE, not '7'"),
        (["fails", "how=politely"], 1, "Error: No luck"),
        (["returns", "kind=silent failure"], 1, "Error: The tool failed"),
        ([], 2, "Missing argument 'TOOL'"),
    ],
)
def test_a_failure_is_a_message_and_an_exit_code(arguments, code, message):
    done = call(*arguments)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_progress_and_logs_are_plain_lines_when_stderr_is_no_terminal():
    done = call("works")
    assert done.stdout == "done"
    half = f"[{'#' * 15}{' ' * 15}] 50% half way"
    assert done.stderr.splitlines()[1:] == [half, 'warning: {"disk":9}', "7"]


@pytest.mark.parametrize(
    ("typed", "outcome"),
    [
        ("y\n2\nred\nno\n\n", "accept Order(count=2, colour='red', wrapped=False, note='none')"),
        ("\n", "decline None"),
        ("", "cancel None"),
        ("y\n2\n", "cancel None"),
    ],
)
def test_answers_can_be_piped_in_and_the_end_of_input_is_no_consent(typed, outcome):
    assert call("order", input=typed).stdout == outcome


def test_a_url_question_shows_its_url():
    done = call("sign_in", input="yes\n")
    assert done.stdout == "accept"
    assert "Sign in\nhttps://login.example/start\n" in done.stderr


def test_read_writes_text_as_utf8_whatever_the_locale():
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    done = simple_mcp("read", WORKSHOP, "docs://readme", env=environment)
    assert (done.returncode, done.stdout) == (0, "héllo 世界")


def test_read_streams_a_template_to_a_file(tmp_path):
    done = simple_mcp("read", WORKSHOP, "parts://5", "-o", "part.bin", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "")
    assert (tmp_path / "part.bin").read_bytes() == b"\xfe" * 5


def test_read_of_an_unknown_uri_fails():
    done = simple_mcp("read", WORKSHOP, "docs://nope")
    assert done.returncode == 1
    assert "not found" in done.stderr


# A child's figure starts from its parent's, so a small process stands in between.
PEAK_KIB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10 * (sys.platform == "darwin"))
"""


@pytest.mark.posix
def test_output_is_written_in_flat_memory(tmp_path):
    output = tmp_path / "big.bin"

    def peak(count):
        command = [COMMAND, "call", WORKSHOP, "mebibytes", f"count={count}", "--output", output]
        return int(subprocess.check_output([sys.executable, "-c", PEAK_KIB, *command]))

    small, large = peak(1), peak(256)
    assert large - small < 16 * 1024
    with output.open("rb") as file:
        assert all(file.read(2**20) == bytes([number]) * 2**20 for number in range(256))
        assert not file.read()
    output.unlink()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fails", "how=politely"], "Error: No luck"),
        (["fails", "how=politely", "after=3"], "Error: No luck"),
        (["fails", "how=badly", "after=3"], "KeyError: 'oops'"),
        (["fails", "how=exit", "after=3"], "SystemExit"),
        (["returns", "kind=missing file"], "missing.bin"),
    ],
)
def test_a_failed_result_leaves_the_older_file_and_no_partial_one(tmp_path, arguments, message):
    (tmp_path / "out").write_text("older")
    done = call(*arguments, "--output", "out", cwd=tmp_path)
    assert done.returncode == 1
    assert message in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "older"}


@pytest.mark.posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_call_leaves_no_file(tmp_path, number):
    command = [COMMAND, "call", WORKSHOP, "stalls", "--output", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "info: stalled\n" in process.stderr
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == ("", 130)
    assert not list(tmp_path.iterdir())


@pytest.mark.posix
def test_output_keeps_the_mode_of_the_older_file_and_a_link_to_it(tmp_path):
    private, link = tmp_path / "private", tmp_path / "link"
    private.touch(0o600)
    link.symlink_to(private)
    call("returns", "kind=data", "--output", link)
    assert link.is_symlink()
    assert (private.read_text(), private.stat().st_mode & 0o777) == ('{"a":1}', 0o600)


@pytest.mark.posix
def test_output_to_a_named_pipe_writes_into_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with subprocess.Popen([COMMAND, "call", WORKSHOP, "returns", "kind=data", "-o", pipe]):
        assert pipe.read_text() == '{"a":1}'
    assert pipe.is_fifo()


@pytest.mark.parametrize(
    ("output", "code", "message"),
    [("nowhere/out", 1, "out': No such file"), (".", 2, "is a directory")],
)
def test_a_tool_does_not_run_if_its_result_has_nowhere_to_go(tmp_path, output, code, message):
    done = call("touches", "path=ran", "--output", output, cwd=tmp_path)
    assert done.returncode == code
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_reader_that_leaves_ends_the_call_quietly():
    command = [COMMAND, "call", WORKSHOP, "mebibytes", "count=100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert (process.stderr.read().splitlines(), process.wait()) == ([b"noise at import"], 1)


@pytest.mark.parametrize("count", [1, 100_000])
def test_rows_are_written_as_json_lines(count):
    done = simple_mcp("call", LEDGERS, "export", f"count={count}")
    assert done.stdout == "".join(f'{{"id":{id},"note":"a\\nb"}}\n' for id in range(count))
    assert (done.returncode, done.stderr) == (0, "committed\n")


def test_rows_that_fail_midway_fail_the_command():
    done = simple_mcp("call", LEDGERS, "export", "count=100000", "fail=true")
    assert (done.returncode, done.stderr) == (1, "Error: The query failed\n")


def test_a_stream_that_is_not_shown_does_not_roll_the_call_back():
    done = simple_mcp("call", LEDGERS, "archive")
    assert (done.returncode, done.stdout, done.stderr) == (0, "Archived", "committed\n")
