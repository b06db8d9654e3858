"""The command at a terminal: the progress bar, questions, and text that stays text."""

import signal

import pytest
from support.command import COMMAND, EXAMPLES, WORKSHOP, at_terminal, simple_mcp

SPELLED_OUT = r"\x1b]0;title\x07\x9b2J"


def call(*arguments):
    return at_terminal(COMMAND, "call", WORKSHOP, *arguments)


@pytest.mark.posix
def test_the_bar_is_drawn_and_gone_at_the_end():
    with call("works") as terminal:
        terminal.expect(f"[{'#' * 15}{' ' * 15}] 50% half way")
        assert terminal.finish() == 0
    assert terminal.screen() == ['warning: {"disk":9}', "done"]


@pytest.mark.posix
def test_the_bar_does_not_spoil_a_result_that_streams_beside_it():
    with at_terminal(
        COMMAND, "call", EXAMPLES / "reports.py", "export_orders", "rows=12000"
    ) as tty:
        tty.expect("% exporting")
        assert tty.finish() == 0
    piped = simple_mcp("call", EXAMPLES / "reports.py", "export_orders", "rows=12000")
    assert tty.screen() == piped.stdout.splitlines()


@pytest.mark.posix
def test_a_result_that_reaches_the_terminal_through_a_pipe_is_not_erased():
    script = '"$0" call "$1" returns kind=data | cat'
    with at_terminal("sh", "-c", script, COMMAND, WORKSHOP) as terminal:
        terminal.finish()
    assert terminal.screen() == ['{"a":1}']


@pytest.mark.posix
def test_a_form_is_asked_field_by_field_until_each_value_is_valid():
    dialogue = [
        ("Place the order?", None),
        ("Accept? [y/N]", "y"),
        ("How many (integer):", ""),
        ("How many (integer):", "0"),
        ("less than the minimum of 1", None),
        ("How many (integer):", "2"),
        ("colour (", "green"),
        ("colour (", "blue"),
        ("wrapped (boolean):", "y"),
        ("note (string):", "007"),
    ]
    with call("order") as terminal:
        for prompt, answer in dialogue:
            terminal.expect(prompt)
            if answer is not None:
                terminal.type(f"{answer}\n")
        assert terminal.finish() == 0
    assert terminal.screen()[-1] == "accept Order(count=2, colour='blue', wrapped=True, note='007')"


@pytest.mark.posix
def test_an_interrupt_at_a_question_exits_quietly():
    with call("order") as terminal:
        terminal.expect("Accept?")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.finish() == 130
    assert terminal.screen() == ["Place the order?", "Accept? [y/N] "]


@pytest.mark.posix
@pytest.mark.parametrize(("fail", "last"), [("false", ""), ("true", "Error: ")])
def test_control_characters_from_a_server_are_spelled_out(fail, last):
    with call("escapes", f"fail={fail}") as terminal:
        terminal.expect(f"50% {SPELLED_OUT}")
        terminal.expect("Accept?")
        terminal.type("y\n")
        terminal.finish()
    screen = terminal.screen()
    assert screen[:2] == [f"info: {SPELLED_OUT}", SPELLED_OUT]
    assert screen[-1] == last + SPELLED_OUT
    assert not set(terminal.output) & {0x07, 0x9B}


def test_a_pipe_gets_control_characters_as_they_are():
    assert simple_mcp("call", WORKSHOP, "escapes").stdout == "\x1b]0;title\x07\x9b2J"


@pytest.mark.posix
def test_a_list_spells_out_control_characters():
    with at_terminal(COMMAND, "list", WORKSHOP) as terminal:
        terminal.finish()
    assert f"      {SPELLED_OUT}" in terminal.screen()


@pytest.mark.posix
def test_binary_data_is_kept_off_a_terminal():
    with call("returns", "kind=bytes") as terminal:
        assert terminal.finish() == 1
    assert terminal.screen() == ["Error: The result is binary: use --output FILE, or a pipe"]
