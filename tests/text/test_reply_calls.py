"""Tool calls and reasoning in every format, through a stream on the default settings."""

import json
import sys
import tracemalloc

import numpy as np
import pytest

from colibri_py import ToolCall
from colibri_py.generate.sampler import Allowed, Sampler
from colibri_py.options import Sampling
from colibri_py.text import StopStrings
from colibri_py.text.replies.pieces import joined
from tests.generate.playback import (
    FORMATS,
    GLM,
    GRANITE,
    HERMES,
    K3,
    TOOLS,
    asking,
    k3_element,
    playback_model,
)

every_format = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
every_thinker = pytest.mark.parametrize("form", [GLM, K3], ids=lambda form: form.name)
LONG = {"path": "a.txt", "content": 'line "one" é\n' * 9}
SHORT = {"path": "b"}


def reply(form, written, *, think="off", **options):
    """The pieces and the result, once the model has written this and ended its turn."""
    stream = playback_model().stream_chat(asking(form, written), TOOLS, think=think, **options)
    pieces = list(stream)
    whole = joined(pieces)
    assert (whole.text, [*whole.tool_calls]) == (stream.result.text, stream.result.tool_calls)
    parts = whole.call_fragments
    assert stream.result.tool_calls == [
        ToolCall(last.name, "".join(part.arguments for part in parts if part.index == last.index))
        for last in parts
        if last.is_last
    ]
    return pieces, stream.result


def arguments_of(result):
    return [json.loads(call.arguments) for call in result.tool_calls]


@every_format
def test_a_call_is_given_out_while_it_is_written(form):
    pieces, result = reply(form, "So" + form.calls(LONG, SHORT))
    assert (result.text, arguments_of(result)) == ("So", [LONG, SHORT])
    assert result.finish_reason == "tool_calls"
    assert sum(bool(piece.call_fragments) for piece in pieces) > len(LONG["content"]) * 0.9


@pytest.mark.parametrize("form", [GLM, K3], ids=lambda form: form.name)
def test_a_long_list_is_given_out_while_it_is_written(form):
    pieces, result = reply(form, form.calls({"lines": ["a line"] * 50}))
    assert arguments_of(result) == [{"lines": ["a line"] * 50}]
    assert sum(bool(piece.call_fragments) for piece in pieces) > 200


@pytest.mark.parametrize(
    ("form", "missing"),
    [
        (GLM, "</tool_call>"),
        (HERMES, "</tool_call>"),
        (HERMES, "}\n</tool_call>"),
        (GRANITE, "]"),
        (GRANITE, "}]"),
        (K3, "<|close|>call<|sep|><|close|>tools<|sep|>"),
        (K3, "<|sep|><|close|>tools<|sep|>"),
    ],
)
def test_a_call_that_lacks_only_its_closing_tag_is_a_call(form, missing):
    assert form.calls(SHORT).endswith(missing)
    _, result = reply(form, form.calls(SHORT).removesuffix(missing))
    assert (result.text, arguments_of(result), result.finish_reason) == ("", [SHORT], "tool_calls")


@every_format
@pytest.mark.parametrize("at_limit", [False, True])
def test_a_call_that_is_cut_off_is_text_and_the_one_before_it_is_kept(form, at_limit):
    written = form.calls(SHORT, {"content": "so far, so good, and then CUT"}).partition("CUT")[0]
    limit = len(form.encode(written)) if at_limit else None
    _, result = reply(form, written, max_tokens=limit, stop=", " if at_limit else None)
    assert arguments_of(result) == [SHORT]
    assert "so far, so good, and then " in result.text
    assert result.finish_reason == ("length" if at_limit else "tool_calls")


@every_format
def test_no_start_of_a_reply_gives_arguments_that_were_not_written(form):
    values = {"path": "p", "size": 123, "lines": [1, 2]}
    written = form.calls(values)
    for limit in range(1, len(form.encode(written))):
        _, result = reply(form, written, max_tokens=limit)
        assert result.finish_reason == "length"
        assert arguments_of(result) in ([], [values])


@every_format
def test_a_stop_string_is_not_looked_for_inside_or_across_a_call(form):
    _, result = reply(form, "a" + form.calls(LONG) + "b", stop=["ab", "line", "}"])
    assert (result.text, arguments_of(result)) == ("ab", [LONG])
    assert result.finish_reason == "tool_calls"
    _, result = reply(form, form.calls(SHORT) + "one two", stop=" t")
    assert (result.text, arguments_of(result), result.finish_reason) == ("one", [SHORT], "stop")


@pytest.mark.parametrize(
    ("entry", "arguments"),
    [
        ('{"arguments": {"city": "Lima"}, "name": "write"}', '{"city": "Lima"}'),
        ('{"name": "write", "parameters": {"a":1}, "id": 7}', '{"a":1}'),
        ('{"type": "function", "function": {"name": "write", "arguments": "{}"}}', "{}"),
        ('{"name": "write", "arguments": null}', "{}"),
        ('{"name": "write", "arguments": {"a": "1\n2"}}', '{"a": "1\\n2"}'),
        ('{"name": "write", "arguments": {"a": 1, "a": 2}}', '{"a": 1, "a": 2}'),
        (
            '{"name": "write", "arguments": {"a": 1.000000000000000001}}',
            '{"a": 1.000000000000000001}',
        ),
        ('{"name": "write", "arguments": {"a": "</tool_call>"}}', '{"a": "</tool_call>"}'),
    ],
)
@pytest.mark.parametrize(
    "tags", ["<tool_call>[{}]", "[\n {}\n]", "<|tool_call|>{}", "<tool_call>{}</tool_call>"]
)
def test_the_forms_of_a_call_in_json(tags, entry, arguments):
    _, result = reply(GRANITE, tags.format(entry))
    assert (result.text, result.tool_calls) == ("", [ToolCall("write", arguments)])


@pytest.mark.parametrize(
    "written",
    [
        "Write <tool_call> first",
        "<tool_call>",
        '[{"name": "Ann", "arguments": {}}]',
        ' {"name": "write"}',
        "[1] A note",
        'As in [{"name": "write", "arguments": {}}]',
        "<tool_call>[]",
        "<tool_ <b> <",
        "<|tool_call|>[1, 2]",
        '<tool_call>{"name": "write", "path": "a"}',
        '<tool_call>{"name": "write", "arguments": []}',
        '<tool_call>{"name": "write", "arguments": "a.txt"}',
        '<tool_call>{"name": "write", "name": "erase"}',
        '<tool_call>{"name": "write", "arguments": {}, "arguments": {"a": 1}}',
        '<tool_call>{"name": "write", "arguments": {"path": "c.txt", oops}}',
        '<tool_call>{"name": "write", "arguments": {"a": 1e999}}',
        '<tool_call>{"name": "write", "arguments": {"a": "\\ud800"}}',
        '<tool_call>{"arguments": {"a": ' + "[" * 2000,
    ],
    ids=lambda written: written[:70],
)
@pytest.mark.parametrize("form", [GRANITE, HERMES], ids=lambda form: form.name)
def test_a_tag_that_no_call_follows_stays_text(form, written):
    pieces, result = reply(form, written)
    assert (result.text, result.finish_reason) == (written, "stop")
    assert not joined(pieces).call_fragments


@pytest.mark.parametrize("form", [GLM, K3], ids=lambda form: form.name)
def test_a_number_between_tags_keeps_its_digits(form):
    digits = "12345678901234567890.123456789"
    _, result = reply(form, form.calls({"size": 7}).replace("7", digits))
    assert result.tool_calls == [ToolCall("write", f'{{"size": {digits}}}')]


def test_text_among_the_arguments_of_k3_is_not_lost():
    _, result = reply(K3, k3_element("tools", k3_element('call tool="write"', '{"path": "a"}')))
    assert (result.text, result.tool_calls) == ('write{"path": "a"}', [])


@pytest.mark.parametrize(("again", "calls"), [("a", 1), ("b", 0)])
def test_arguments_may_be_written_twice_if_they_are_the_same(again, calls):
    members = f'"arguments": {{"path": "a"}}, "name": "f", "arguments": {{"path": "{again}"}}'
    _, result = reply(GRANITE, f"<tool_call>[{{{members}}}]")
    assert (len(result.tool_calls), bool(result.text)) == (calls, not calls)


@every_format
def test_a_forbidden_call_is_never_made(form):
    pieces, result = reply(form, "So" + form.calls(LONG), tool_choice="none")
    assert not joined(pieces).call_fragments
    assert "a.txt" in result.text
    assert result.finish_reason == "stop"


@pytest.mark.parametrize(
    ("form", "tag"),
    [(GLM, "<tool_call>"), (GRANITE, "<|tool_call|>"), (K3, "<|open|>")],
)
def test_the_token_that_opens_a_forbidden_call_is_never_drawn(form, tag):
    (token,) = form.encode(tag)
    assert token in reply(form, tag)[1].ids
    assert token not in reply(form, tag, tool_choice="none")[1].ids


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0}, {"temperature": 1e300, "top_p": 1}, {"top_k": 3}]
)
def test_a_forbidden_token_has_no_chance(options):
    sampler, logits = Sampler(Sampling(seed=0, **options)), np.float32([0, 9, 0, 9])
    allowed = Allowed(len(logits), [1, 3]).of(logits)
    assert {sampler.sample(allowed, index) for index in range(200)} <= {0, 2}
    assert logits[1] == 9


@pytest.mark.parametrize(
    ("form", "written", "text"),
    [
        (GLM, "Easy.</think>Write `<think>` or </think>.", "Write `<think>` or </think>."),
        (
            K3,
            "Easy.<|close|>think<|sep|>" + k3_element("response", "A") + k3_element("think", "B"),
            "AB",
        ),
    ],
)
def test_only_the_reasoning_that_opens_a_turn_is_reasoning(form, written, text):
    _, result = reply(form, written, think=None)
    assert (result.reasoning, result.text) == ("Easy.", text)


def test_with_thinking_off_a_lone_tag_is_part_of_the_answer():
    _, result = reply(GLM, "<think> is a tag")
    assert (result.reasoning, result.text) == ("", "<think> is a tag")


@every_thinker
def test_reasoning_that_is_never_closed_is_the_answer_unless_it_was_cut(form):
    _, result = reply(form, "It is four.", think=None)
    assert (result.reasoning, result.text, result.finish_reason) == ("", "It is four.", "stop")
    _, result = reply(form, "It is four.", think=None, max_tokens=5)
    assert (result.reasoning, result.text, result.finish_reason) == ("It is", "", "length")


@every_thinker
def test_a_call_that_ends_unclosed_reasoning_is_made(form):
    _, result = reply(form, "Hm" + form.calls(SHORT), think=None)
    assert (result.reasoning + result.text, arguments_of(result)) == ("Hm", [SHORT])


def steps_of(work):
    """Counts the lines of Python that `work` runs, and the calls that they make."""
    steps = 0

    def count(frame, event, argument):
        nonlocal steps
        steps += 1
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return steps


@every_format
def test_the_work_for_a_call_is_in_proportion_to_its_length(form):
    def steps(length):
        values = {f"k{i}": "v" for i in range(length // 20)} | {"content": "x" * length}
        parser, ids = form.parser("off", True), form.encode(form.calls(values))
        pieces = []
        taken = steps_of(lambda: pieces.extend(map(parser.push, ids)))
        assert arguments_of(joined(pieces)) == [values]
        return taken

    assert steps(2000) < 11 * steps(200)


@every_format
def test_a_token_of_a_long_call_does_not_copy_what_came_before(form):
    def allocated_by(token):
        tracemalloc.start()
        try:
            assert parser.push(token).call_fragments
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    parser, ids = form.parser("off", True), form.encode(form.calls({"content": "x" * 20_000}))
    for token in ids[:19_000]:
        parser.push(token)
    assert min(map(allocated_by, ids[19_000:19_005])) < 5000  # Now and then a list grows.


def test_the_work_for_stop_strings_hardly_depends_on_their_number_and_length():
    def steps(length, count):
        stops = StopStrings(["a" * length + "b", *(f"a{number}!" for number in range(count))])
        return steps_of(lambda: [stops.push(letter) for letter in "a" * 2 * length])

    assert steps(2000, 2000) < 15 * steps(200, 200)
