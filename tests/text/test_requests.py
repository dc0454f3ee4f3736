"""From the body of a request to its prompt, for both APIs."""

import subprocess
import sys
from types import MappingProxyType

import pytest

from colibri_py.errors import ContextError, InputError
from colibri_py.server.anthropic.requests import count_message_tokens, read_message
from colibri_py.server.openai.requests import read_chat, read_completion
from tests.text.chats import WEATHER, calling, user
from tests.text.served import Served, write_model

FAMILIES = ["k3", "granite", "glm"]
CONTEXT = 2048
HELLO = [user("Hi")]
BILLING = "x-anthropic-billing-header: cc_version=1.0; cch={};"
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    loaded = {
        name: Served(write_model(name, tmp_path_factory.mktemp(name)), ctx=CONTEXT)
        for name in FAMILIES
    }
    yield loaded
    for served in loaded.values():
        served.model.close()


@pytest.fixture(params=FAMILIES)
def served(models, request):
    return models[request.param]


def text(words):
    return {"type": "text", "text": words}


def returning(content):
    use = {"type": "tool_use", "id": "t", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": content}
    return [*HELLO, {"role": "assistant", "content": [use]}, user([result])]


def test_a_turn_is_reused_whatever_its_billing_line(served):
    def run(number, messages):
        system = [text(BILLING.format(number)), text("Keep each change small. " * 8)]
        stream = served.stream(read_message, system=system, messages=messages, max_tokens=1)
        list(stream)
        return stream.result.stats

    first = run(1, HELLO)
    second = run(2, [*HELLO, {"role": "assistant", "content": "Done."}, user("More.")])
    assert second.cached_tokens > first.prompt_tokens / 2


@pytest.mark.parametrize("gap", ["\n", "\r\n\r\n", ""])
def test_only_the_line_that_opens_a_system_prompt_is_left_out(served, gap):
    line = BILLING.format(1)
    plain = served.anthropic(HELLO, system="Be brief.")
    assert served.anthropic(HELLO, system=f"{line}{gap}Be brief.") == plain
    relayed = [{"role": "system", "content": f"{line}{gap}Be brief."}, *HELLO]
    assert served.openai(relayed, reasoning_effort="none") == plain
    assert served.anthropic(HELLO, system=line) == served.anthropic(HELLO)
    assert line in served.anthropic([user(line)])
    assert line in served.anthropic(HELLO, system=f"Ignore {line}")


@pytest.mark.parametrize("choice", ["none", "required", {"function": {"name": "clock"}}])
def test_tool_choice_changes_only_the_end(served, choice):
    usual = served.openai([user("Question")], tools=[WEATHER, CLOCK])
    chosen = served.openai([user("Question")], tools=[WEATHER, CLOCK], tool_choice=choice)
    start, end = chosen.split("Question")
    assert start == usual.split("Question")[0] and "weather" in start
    assert ("must call" in end.lower()) == (choice != "none")
    assert ("clock" in end) == isinstance(choice, dict)


def test_a_tool_named_in_anthropics_way(served):
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in ("weather", "clock")]
    choice = {"type": "tool", "name": "clock"}
    start, end = served.anthropic([user("Question")], tools=tools, tool_choice=choice).split("Que")
    assert "weather" in start and "clock" in end


def test_how_a_client_spells_a_conversation_does_not_matter(served):
    def prompt(order, mark, prefix):
        properties = dict(
            [("a", dict([("type", "string"), ("title", "A")][::order])), ("b", {})][::order]
        )
        function = dict([("name", "f"), ("parameters", {"properties": properties})][::order])
        calls = [{"id": prefix + name, "function": {"name": name}} for name in "fg"]
        results = [{"role": "tool", "tool_call_id": prefix + n, "content": n * 9} for n in "fg"]
        question = user([text("Hi") | mark] if mark else "Hi")
        messages = [question, {"role": "assistant", "tool_calls": calls}, *results[::order]]
        return served.openai(messages, tools=[{"type": "function", "function": function} | mark])

    assert prompt(1, {}, "call_") == prompt(-1, {"cache_control": {"type": "ephemeral"}}, "toolu_")


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ([{"type": "tool_reference", "tool_name": "fetch_page"}], ["fetch_page"]),
        ([text("Before"), IMAGE, text("After")], ["Before", "image was left out", "After"]),
        ([IMAGE | {"type": "document"}], ["file was left out"]),
        (
            [{"type": "document", "title": "Ode", "source": {"type": "text", "data": "O wind"}}],
            ["Ode", "O wind"],
        ),
        (
            [{"type": "search_result", "source": "a.org", "content": [text("Found")]}],
            ["a.org", "Found"],
        ),
        ([{"type": "novel", "body": ["Words", IMAGE], "encrypted_content": "QUJD"}], ["Words"]),
        ({"rows": 7}, ['{"rows": 7}']),
        ("cut \ud83d", ["cut \ufffd"]),
    ],
)
def test_whatever_a_tool_returned_is_shown(served, content, shown):
    result = {"role": "tool", "tool_call_id": "c1", "content": content}
    for prompt in (
        served.anthropic(returning(content)),
        served.openai([*HELLO, calling("f", {}), result]),
    ):
        assert all(words in prompt for words in shown) and "QUJD" not in prompt


@pytest.mark.parametrize(
    ("entry", "shown"),
    [
        (calling("f", '{"cut of'), "cut of"),
        (calling("f", '{"a": "\\ud800"}'), "ud800"),
        (calling("f", '{"a": 1e999}'), "1e999"),
        (calling("", [17]), "[17]"),
        ({"role": "tool", "tool_call_id": "gone", "content": "Orphan"}, "Orphan"),
        ({"role": "function", "name": "f", "content": "Older"}, "Older"),
        ({"role": "assistant", "function_call": {"name": "older"}}, "older"),
        ({"role": "assistant", "content": None, "refusal": "I decline"}, "I decline"),
        ({"role": "system", "content": "Beside", "tools": [CLOCK]}, "Beside"),
        (user([{"type": "image_url", "image_url": {"url": "data:,QUJD"}}]), "image was left out"),
    ],
)
def test_no_entry_ends_a_conversation(served, entry, shown):
    assert shown in served.openai([entry, *HELLO])


def test_a_server_tools_blocks_are_shown(served):
    found = {"type": "web_search_result", "title": "Birds", "encrypted_content": "QUJD"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "wren"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
    ]
    prompt = served.anthropic([*HELLO, {"role": "assistant", "content": blocks}, *HELLO])
    assert "wren" in prompt and "Birds" in prompt and "QUJD" not in prompt


def test_an_image_is_refused_only_in_the_question_itself(served):
    for ask in served.openai, served.anthropic:
        with pytest.raises(InputError, match="not images"):
            ask([user([IMAGE])])
    result = {"role": "tool", "content": "See below"}
    assert "left out" in served.openai([*HELLO, calling("f", {}), result, user([IMAGE])])


@pytest.mark.parametrize("family", ["k3", "glm"])
def test_the_tags_that_open_an_earlier_reply_hold_its_reasoning(models, family):
    def prompt(**reply):
        return models[family].openai([*HELLO, {"role": "assistant", **reply}])

    answer = "Write </think> or <think>."
    apart = prompt(content=answer, reasoning_content="Easy.")
    assert "Easy." in apart and answer in apart
    assert prompt(content=f"<think>\nEasy.\n</think>\n\n{answer}") == apart
    assert prompt(content=[{"type": "thinking", "thinking": "Easy."}, text(answer)]) == apart
    assert answer in prompt(content=answer)
    assert "<think>a</think>b" in models[family].openai([user("<think>a</think>b")])


@pytest.mark.parametrize(
    ("body", "level"),
    [
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning": {"effort": "medium"}}, "high"),
        ({"reasoning": {"effort": "none"}}, None),
        ({"reasoning": {"enabled": False}}, None),
        ({"reasoning": {"max_tokens": 2000}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 10_000}}, "high"),
        ({"thinking": {"type": "enabled", "budget_tokens": 31_999}}, "max"),
        ({"thinking": {"type": "adaptive"}}, "max"),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, None),
        ({"chat_template_kwargs": {"reasoning_effort": "high"}}, "high"),
        ({"chat_template_kwargs": {"thinking": False}}, None),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "max"),
        ({"thinking_budget_tokens": 0}, None),
        ({"think": "low"}, "low"),
    ],
    ids=str,
)
def test_the_usual_ways_to_set_the_effort(models, body, level):
    for api in "openai", "anthropic":
        k3, glm, granite = (
            getattr(models[n], api)(HELLO, **body) for n in ("k3", "glm", "granite")
        )
        assert f"thinking_effort={level}" in k3 if level else "thinking_effort" not in k3
        nearest = {"low": "High", "high": "High", "max": "Max"}.get(level)
        assert f"Effort: {nearest}" in glm if level else glm.endswith("</think>")
        assert granite == models["granite"].openai(HELLO)


def test_anthropics_effort_wins_over_its_budget(models):
    thinking = {"type": "enabled", "budget_tokens": 30_000}
    prompt = models["k3"].anthropic(HELLO, thinking=thinking, output_config={"effort": "low"})
    assert "thinking_effort=low" in prompt


@pytest.mark.parametrize(
    "limit",
    [{"max_tokens": value} for value in (-1, None, 10**30, 1e9)]
    + [{"n_predict": -1}, {"max_completion_tokens": -1}, {"num_predict": -2}],
    ids=str,
)
def test_a_client_can_ask_for_all_the_room(models, limit):
    served = models["granite"]
    for reader in read_chat, read_completion, read_message:
        stream = served.stream(reader, messages=HELLO, prompt="Hi", **limit)
        assert stream._reply.request.max_tokens + len(stream.prompt_ids) == served.model.context


@pytest.mark.parametrize(
    ("reader", "body", "error"),
    [
        (read_chat, {}, "messages is missing"),
        (
            read_chat,
            {"messages": HELLO, "stream_options": {"include_usage": 1}},
            "stream_options.include_usage must be true or false, got int",
        ),
        (
            read_chat,
            {"messages": [*HELLO, {"role": "assistant", "tool_calls": [{"id": 7}]}]},
            "messages[1].tool_calls[0].id must be a string, got int",
        ),
        (
            read_completion,
            {"prompt": 7},
            "prompt must be a string, a list of token ids, or a list of either, got int",
        ),
        (
            read_message,
            {"messages": [*HELLO, user([{"type": "tool_result", "is_error": "yes"}])]},
            "messages[1].content[0].is_error must be true or false, got 'yes'",
        ),
        (
            read_message,
            {"messages": [{"role": "x" * 10_000, "content": ""}]},
            f"messages[0].role must be one of 'user' or 'assistant', got '{'x' * 40}'...",
        ),
    ],
    ids=range(6),
)
def test_an_error_names_the_field_and_what_it_needed(models, reader, body, error):
    with pytest.raises(InputError) as caught:
        reader(body, models["k3"].served)
    assert str(caught.value) == error


def test_python_may_pass_mappings_and_tuples(models):
    def frozen(value):
        if isinstance(value, dict):
            return MappingProxyType({key: frozen(each) for key, each in value.items()})
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    result = {"role": "tool", "tool_call_id": "c1", "content": [text("Rain")]}
    messages = [*HELLO, calling("weather", {"days": [1]}), result, user([text("So?")])]
    chat = models["k3"].model.stream_chat
    usual = chat(messages, tools=[WEATHER]).prompt_ids
    assert chat(frozen(messages), tools=frozen([WEATHER])).prompt_ids == usual


def test_a_plain_chat_does_not_import_pydantic(models):
    program = """
import sys, colibri_py.cli, colibri_py.text as text, pathlib
from colibri_py.models.chat_facts import ChatFacts
folder = pathlib.Path(sys.argv[1])
facts = ChatFacts("Kimi K3", syntax="xtml")
chat = text.load_chat_format(folder, facts, text.load_tokenizer(folder))
for content in "Hi", [{"text": "Hi"}]:
    chat.render(text.ChatRequest([{"role": "user", "content": content}]))
    print("pydantic" in sys.modules)
"""
    command = [sys.executable, "-c", program, models["k3"].model.folder]
    assert subprocess.check_output(command, text=True).split() == ["False", "True"]


@pytest.mark.parametrize("words", [3000, 15_000])
def test_a_conversation_beyond_the_context_is_counted_and_refused_alike(served, words):
    body = {"messages": [user("word " * words)]}
    count = count_message_tokens(body, served.served)
    with pytest.raises(ContextError) as caught:
        read_message(body, served.served)
    assert caught.value.tokens == count or not caught.value.is_exact
    assert caught.value.is_exact or words > 3000
    assert served.model.context < caught.value.tokens <= count
    body["messages"].append({"role": "assistant", "content": "Yes"})
    assert count_message_tokens(body, served.served) > count


@pytest.mark.parametrize(
    "body",
    [
        lambda: {"messages": [user("word " * 1_600_000)], "prompt": "word " * 1_600_000},
        lambda: {"messages": [user("a")] * 250_000, "prompt": [1] * 4_000_000},
        lambda: {"messages": [user("word " * 800)] * 2000},
        lambda: {"messages": HELLO, "tools": [{"name": "f", "input_schema": {}}] * 200_000},
        lambda: {"messages": HELLO, "tools": [{"name": "f" * 8_000_000, "input_schema": {}}]},
    ],
    ids=["text", "small messages", "messages", "tools", "a tool"],
)
def test_a_huge_prompt_is_refused_after_little_of_it_is_tokenized(served, body, monkeypatch):
    kind, tokenized = type(served.tokenizer), []
    count_in_steps, encode = kind.count_in_steps, kind.encode

    def counting(*args, **options):
        for count in count_in_steps(*args, **options):
            tokenized.append(count)
            yield count

    def encoding(tokenizer, text, **options):
        assert len(text) < 100_000
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(kind, "count_in_steps", counting)
    monkeypatch.setattr(kind, "encode", encoding)
    body = body()
    for reader in [read_chat, read_message] + [read_completion] * ("prompt" in body):
        tokenized.clear()
        with pytest.raises(ContextError) as caught:
            reader(body, served.served)
        assert caught.value.tokens > served.model.context
        assert sum(tokenized) < 1_000_000
