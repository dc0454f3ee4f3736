import json

from colibri_py import Piece, ToolCall
from colibri_py.cli.reply import print_pieces


def test_reasoning_answer_and_tool_calls_each_get_their_own_lines(capsys):
    call = ToolCall("weather", '{"city": "Paris"}')
    print_pieces(
        [Piece(reasoning="Hm"), Piece(), Piece("One "), Piece("moment"), Piece(tool_calls=(call,))]
    )
    printed = capsys.readouterr()
    answer, call_line = printed.out.splitlines()
    assert (printed.err, answer) == ("Hm\n", "One moment")
    assert json.loads(call_line) == {"name": call.name, "arguments": call.arguments}
