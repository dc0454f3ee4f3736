"""Enforced output through the Python API. Random weights know no JSON, so the mask does it all."""

import re
import subprocess
import sys

import pytest

import colibri_py
from benchmarks.schemas import SCHEMAS, as_format, between, is_valid, record
from colibri_py.errors import InputError
from tests.support.fixed_day import on_a_fixed_day
from tests.text.chats import user
from tests.text.enforcing import tool
from tests.text.served import write_model

SMALL = record(n=between("integer", 0, 99), unit={"enum": ["C", "F"]})
HELLO = [user("Hi")]


@pytest.fixture(scope="module", params=["k3", "glm", "granite"])
def model(request, tmp_path_factory):
    with colibri_py.load(write_model(request.param, tmp_path_factory.mktemp("tiny"))) as loaded:
        yield loaded


def test_an_answer_fits_its_schema(model):
    result = model.chat(HELLO, think="off", response_format=as_format(SMALL), seed=1)
    assert is_valid(result.text, SMALL)
    assert result.finish_reason == "stop"


def test_a_required_call_is_made(model):
    tools, fields = [tool("f", SMALL)], {"tool_choice": "required", "parallel_tool_calls": False}
    result = model.chat(HELLO, tools, think="off", seed=1, **fields)
    (call,) = result.tool_calls
    assert is_valid(call.arguments, SMALL)
    assert (call.name, result.text, result.finish_reason) == ("f", "", "tool_calls")


def test_the_limit_cuts_an_answer_with_length(model):
    result = model.chat(HELLO, think="off", response_format=as_format(SMALL), max_tokens=3)
    assert (result.text[0], result.finish_reason) == ("{", "length")


def test_plain_text_takes_a_format(model):
    result = model.generate("Hi", response_format={"type": "regex", "pattern": r"é\d{3}"})
    assert re.fullmatch("é[0-9]{3}", result.text)
    assert result.finish_reason == "stop"


def test_a_refusal_comes_when_the_stream_is_made(model):
    with pytest.raises(InputError, match="uniqueItems"):
        model.stream_chat(HELLO, response_format=as_format({"uniqueItems": True}))


def test_a_chat_that_demands_nothing_never_loads_llguidance(tiny_granite):
    program = (
        "import sys, colibri_py;"
        f"colibri_py.load(sys.argv[1]).chat({HELLO}, max_tokens=1);"
        "sys.exit('llguidance' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tiny_granite], check=True)


@pytest.mark.real_model
def test_the_real_granite(granite):
    question = "Name a city and its country."
    weather = record(city={"type": "string"})
    with on_a_fixed_day(), colibri_py.load(granite) as model:
        options = {"temperature": 0, "max_tokens": 60}
        answer = model.chat(
            [user(question)], response_format=as_format(SCHEMAS[question]), **options
        )
        assert is_valid(answer.text, SCHEMAS[question])

        tools = [tool("get_weather", weather, strict=True)]
        for choice in ("auto", "required"):
            asked = [user("What is the weather in Oslo?")]
            (call,) = model.chat(asked, tools, tool_choice=choice, **options).tool_calls
            assert is_valid(call.arguments, weather)
            assert "Oslo" in call.arguments

        begun = [user("Count to five."), {"role": "assistant", "content": "One, two, three,"}]
        assert model.chat(begun, continue_final_message=True, **options).text.startswith(" four")
