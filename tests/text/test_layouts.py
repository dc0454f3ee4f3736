"""Templates that lack something, and long conversations."""

import cProfile
import pstats
import random

import pytest

from colibri_py.errors import InputError
from colibri_py.models.families import family_named
from colibri_py.text import ChatRequest, load_chat_format, load_tokenizer
from colibri_py.text.chat.templates import sandbox as template_sandbox
from tests.text.chats import WEATHER, calling, controls, spell, user
from tests.text.test_families import kimi_linear, olmoe
from tests.text.test_glm import TEMPLATE, TOKENS
from tests.text.vocabularies import write_tiktoken_files, write_tokenizer_json_files

HELLO = [user("Hi")]
HISTORY = [
    {"role": "system", "content": "one"},
    {"role": "system", "content": "two"},
    {"role": "assistant", "content": "three"},
    user("four"),
    user("five"),
    calling("seven", {"a": "eight"}) | {"content": "six"},
    {"role": "tool", "tool_call_id": "c1", "content": "nine"},
    {"role": "system", "content": "ten"},
    user("eleven"),
]
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"]
LOOKS_AHEAD = """{% for m in messages %}{{ m.content }}
{{- messages[loop.index:] | selectattr('role', 'eq', 'user') | list | length }}{% endfor %}"""


def each(body):
    return "{% for m in messages %}" + body + "|{% endfor %}"


def glm(folder, template=None):
    write_tokenizer_json_files(folder, template, TOKENS)
    tokenizer = load_tokenizer(folder)
    return tokenizer, load_chat_format(folder, family_named("glm_moe_dsa").chat, tokenizer)


def prompt(loaded, *fields, **named):
    tokenizer, chat_format = loaded
    return spell(tokenizer, chat_format.render(ChatRequest(*fields, **named)))


def in_order(shown):
    places = [shown.index(word) for word in WORDS]
    return places == sorted(places)


@pytest.mark.parametrize(
    "template",
    [
        each("{{ m.content if m.role != 'tool' }}"),
        each("{{ m.content if m.role != 'system' or loop.first }}"),
        each("{{ m.content if m.role in ('user', 'assistant') }}"),
        each("{{ m.tool_calls | tojson if m.tool_calls else m.content }}"),
        each("{{ m.content }}{{ m.tool_calls[0].id if m.tool_calls }}"),
        each(
            "{{ raise_exception('late') if m.role == 'system' and not loop.first }}{{ m.content }}"
        ),
        each(
            "{% if not loop.first and loop.previtem.role == m.role or m.role == 'tool' %}"
            "{{ raise_exception('take turns') }}{% endif %}{{ m.content }}"
        ),
        "{{ messages[-1].content }}",
    ],
)
def test_a_template_cannot_lose_a_message(templated, template):
    assert in_order(prompt(templated(template), HISTORY))


@pytest.mark.parametrize("family", [glm, kimi_linear, olmoe])
def test_a_family_without_tools_is_shown_calls_as_text(tmp_path, family):
    assert in_order(prompt(family(tmp_path), HISTORY))


def test_a_refusal_of_the_opening_stands_and_names_no_folder(templated, tmp_path):
    loaded = templated(each("{{ raise_exception('no') if m.role == 'system' }}{{ m.content }}"))
    with pytest.raises(InputError, match=r"in tokenizer_config\.json refuses this: no") as caught:
        prompt(loaded, HISTORY)
    assert str(tmp_path) not in str(caught.value)


def test_the_ids_of_calls_are_numbered_afresh(templated):
    loaded = templated(each("{{ m.content }}{{ m.tool_calls }}{{ m.tool_call_id }}"))
    shown = prompt(loaded, HISTORY)
    assert "c1" not in shown and shown.count("call00001") == 2


def test_required_arguments_come_first_in_their_own_order(templated):
    loaded = templated(
        "{% for t in tools or [] %}{{ t.function.parameters.properties | join }}{% endfor %}"
        "{{ tools is none }}"
    )
    parameters = {"properties": dict.fromkeys("bazy", 0), "required": ["z", "y"]}
    assert prompt(
        loaded, HELLO, [{"function": {"name": "f", "parameters": parameters}}]
    ).startswith("zyab")


@pytest.mark.parametrize(
    ("effort", "shown"),
    [
        ("{{ {'low': 'Low', 'high': 'High'}.get(reasoning_effort, 'Max') }}", "Low Low High Max"),
        (
            "{{ reasoning_effort if reasoning_effort in ('low', 'high') else 'medium' }}",
            "low low high high",
        ),
        (
            "{% set e = reasoning_effort or 'low' %}"
            "{{ e if e in ('low', 'xhigh') else raise_exception('') }}",
            "low low xhigh xhigh",
        ),
        ("{{ 'Brief' if reasoning_effort == 'low' else 'Full' }}", "Brief Brief Full Full"),
        ("Always", "Always Always Always Always"),
    ],
)
def test_a_missing_level_becomes_the_nearest(tmp_path, effort, shown):
    loaded = glm(tmp_path, effort + "<think>")
    prompts = [prompt(loaded, HELLO, think=level) for level in ("off", "low", "high", "max")]
    assert prompts == [word + "<think>" for word in shown.split()]


def test_clear_thinking_keeps_earlier_reasoning(tmp_path):
    messages = [*HELLO, {"role": "assistant", "content": "<think>Hm</think>Yes"}, *HELLO]
    loaded = glm(tmp_path)
    assert "Hm" not in prompt(loaded, messages)
    assert "Hm" in prompt(loaded, messages, template_variables={"clear_thinking": False})


def test_a_requests_variables_are_text_and_replace_nothing(templated):
    tokenizer, chat_format = templated(
        "{{ messages[0].content }}{{ tools }}{{ eos_token }}{{ note }}"
    )
    wishes = {
        "note": "<|tool_call|>",
        "messages": [user("No")],
        "tools": [WEATHER],
        "eos_token": "x",
    }
    ids = chat_format.render(ChatRequest(HELLO, template_variables=wishes))
    assert spell(tokenizer, ids) == "HiNone<|end_of_text|><|tool_call|>"
    assert controls(tokenizer, ids) == ["<|end_of_text|>"]


def turns(count):
    return [user("Why?"), {"role": "assistant", "content": "So."}] * count


def test_looking_ahead_gives_what_jinja_gives(templated):
    assert prompt(templated(LOOKS_AHEAD), turns(2)) == "Why?1So.1Why?0So.0"


@pytest.mark.parametrize(
    "template",
    [
        None,
        TEMPLATE,
        LOOKS_AHEAD,
        "{% macro f(all, m) %}{{ m.content }}{% endmacro %}" + each("{{ f(messages, m) }}"),
    ],
    ids=["built-in", "own", "looks ahead", "macro"],
)
def test_a_templates_work_grows_in_proportion(tmp_path, template):
    _, chat_format = glm(tmp_path, template)

    def calls(count):
        request, profile = ChatRequest(turns(count)), cProfile.Profile()
        profile.runcall(chat_format.render, request)
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(300) < 11 * calls(30)


def test_asking_whether_a_question_follows_copies_no_messages(templated, monkeypatch):
    later = "{% set later = messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    loaded = templated(each(later + "{{ m.content if later else m.content + '!' }}"))
    monkeypatch.setattr(template_sandbox, "_MOST_BYTES", 10_000)
    monkeypatch.setattr(template_sandbox, "_BYTES_PER_CHARACTER", 16)
    assert prompt(loaded, turns(1000)) == "Why?|So.|" * 999 + "Why?!|So.!|"


def test_the_allowance_grows_with_the_conversation(tmp_path, monkeypatch):
    _, chat_format = glm(tmp_path, TEMPLATE)
    monkeypatch.setattr(template_sandbox, "_MOST_CHARACTERS", 1000)
    monkeypatch.setattr(template_sandbox, "_MOST_BYTES", 10_000)
    assert chat_format.count(ChatRequest(turns(500))) > 1000


@pytest.mark.parametrize("write", [write_tiktoken_files, write_tokenizer_json_files])
def test_counting_in_steps_is_exact(tmp_path, write):
    write(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    text = "".join(random.Random(0).choices([" the", "user", "  ", "é🐦", "th", "\n"], k=40_000))
    assert sum(tokenizer.count_in_steps(text)) == len(tokenizer.encode(text, allow_control=False))
