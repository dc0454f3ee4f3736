"""Nothing that a model writes, or that its files hold, can command a terminal."""

import io
import json
import logging
import sys

import pytest

from colibri_py import Piece
from colibri_py.cli.reply import print_pieces
from colibri_py.cli.terminal import note, showing_warnings
from colibri_py.text import ToolCall
from tests.inputs.using import invoke, refusal
from tests.weights.test_safetensors import ENTRY, content

HOSTILE = "\x1b]0;é\x07\x9b2J\x08\x7f"
SPELLED = r"\x1b]0;é\x07\x9b2J\x08\x7f"


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def test_a_reply_is_spelled_out_on_a_terminal_and_exact_in_a_pipe(monkeypatch, capsys):
    call = ToolCall(name=HOSTILE, arguments=HOSTILE)
    pieces = [Piece(reasoning=HOSTILE), *(Piece(text=letter) for letter in HOSTILE + "\t\r\n")]
    pieces.append(Piece(tool_calls=(call,)))
    print_pieces(pieces)
    text, call_line, _ = capsys.readouterr().out.split("\n")
    assert text == HOSTILE + "\t\r"
    assert json.loads(call_line)["name"] == HOSTILE
    assert call_line.isprintable()

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out := Terminal())
        patch.setattr(sys, "stderr", err := Terminal())
        print_pieces(pieces)
    assert out.getvalue() == f"{SPELLED}\t\n{call_line}\n"
    assert SPELLED in err.getvalue()


@pytest.mark.parametrize(("name", "shown"), [(HOSTILE, SPELLED), ("\ud800", r"\ud800")])
def test_a_tensor_name_in_an_error_and_in_a_check(folder, name, shown):
    (folder / "model.safetensors").write_bytes(content({name: ENTRY | {"dtype": "Q4"}}))
    assert shown in refusal(folder)
    assert shown in invoke("check", folder).stdout


def test_a_template_s_own_message(folder):
    (folder / "chat_template.jinja").write_text(f"{{{{ raise_exception('{HOSTILE}') }}}}")
    assert SPELLED in refusal(folder)


def test_notes_and_warnings(capsys):
    note(HOSTILE)
    with showing_warnings():
        logging.getLogger("colibri_py.engine").warning("%s", HOSTILE)
    assert capsys.readouterr().err == f"{SPELLED}\nWarning: {SPELLED}\n"
