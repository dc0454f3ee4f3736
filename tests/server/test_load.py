"""Many clients at once."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise

import psutil
import pytest

from tests.cli.command import EXACT
from tests.server.process import CHAT, ask, serving

CLIENTS, PROMPTS = 32, 16
ROUNDS, REQUESTS = 5, 400  # in each round


def body(number):
    seed = number % PROMPTS
    return ask(f"Question {seed}", seed=seed, max_tokens=4, reasoning_effort="none")


def outcome_of(server, number, solo_answers):
    with server.http.stream("POST", CHAT, json=body(number) | {"stream": True}) as response:
        assert response.status_code == 200
        lines = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        if number % 3 == 0:  # while it waits, or after its first token
            list(islice(lines, 1 + number % 2))
            return "left"
        *chunks, last = lines
    deltas = [json.loads(chunk)["choices"][0]["delta"] for chunk in chunks]
    assert last == "[DONE]"
    assert "".join(delta.get("content", "") for delta in deltas) == solo_answers[number % PROMPTS]
    return "answered"


@pytest.mark.slow
def test_a_crowd_gets_the_solo_answers_in_flat_memory(tiny_k3):
    # The context bounds the snapshots.
    with serving(tiny_k3, *EXACT, "--ctx", 128) as server:
        replies = [server.http.post(CHAT, json=body(number)).json() for number in range(PROMPTS)]
        solo_answers = [reply["choices"][0]["message"]["content"] for reply in replies]
        assert len(set(solo_answers)) > PROMPTS // 2
        outcomes, resident = Counter(), []
        with ThreadPoolExecutor(CLIENTS) as clients:
            for numbers in [range(REQUESTS)] * ROUNDS:
                outcomes.update(clients.map(lambda n: outcome_of(server, n, solo_answers), numbers))
                server.wait_for(running=0, waiting=0)
                resident.append(psutil.Process(server.process.pid).memory_info().rss)
        print(outcomes, resident)
        assert outcomes.keys() == {"answered", "left"}
        assert server.metric("generations_total", outcome="cancelled") > 0
        assert server.metric("generations_total", outcome="error") == 0
        # Snapshots and recordings fill their shares at a pace that depends on which requests meet.
        # A leak would grow in every round.
        least_growth = min(after - before for before, after in pairwise(resident))
        assert least_growth < 1000 * REQUESTS
