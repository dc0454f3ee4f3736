"""Gemma 4's replies, as the official clients of the three APIs get them."""

import json

import openai
import pytest

from tests.generate.playback import PARAMETERS, TOOLS
from tests.server.official import CLIENTS
from tests.server.process import serving
from tests.text.gemma import asking, write_sentencepiece_files

WRITTEN = (
    "<|channel>thought\nHm €\n<channel|> So"
    '<|tool_call>call:write{content:<|"|>a "b"\n€<|"|>,lines:[1,2]}<tool_call|>'
    "<|tool_call>call:write{}<tool_call|><|tool_response>"
)
CALLS = [("write", {"content": 'a "b"\n€', "lines": [1, 2]}), ("write", {})]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_sentencepiece_files(tmp_path_factory.mktemp("gemma"))
    with serving(folder, module="tests.text.gemma") as server:
        yield server


@pytest.mark.parametrize(("api", "streamed"), CLIENTS.values(), ids=CLIENTS)
def test_a_thought_an_answer_and_calls(server, api, streamed):
    turn = api(server, streamed).ask(asking(WRITTEN), TOOLS, thinks=True)
    assert (turn.reasoning, turn.text, turn.calls) == ("Hm €", " So", CALLS)
    assert turn.finish_reason == "tool_calls"
    assert (len(turn.fragments) > 10) == streamed


def test_the_responses_api_takes_its_own_output_back(server):
    responses = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").responses
    tools = [{"type": "function", "name": "write", "parameters": PARAMETERS, "strict": False}]
    request = {"model": "any", "tools": tools, "reasoning": {"effort": "high"}}
    with responses.stream(input=asking(WRITTEN), **request) as stream:
        reply = stream.get_final_response()
    thought, _, *calls = reply.output
    assert (thought.content[0].text, reply.output_text) == ("Hm €", " So")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS

    output = asking("Good<channel|>Done")[0]["content"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call in calls
    ]
    history = [*asking(WRITTEN), *(item.model_dump() for item in reply.output), *results]
    assert responses.create(input=history, **request).output_text == "Done"
