"""Each figure of `/metrics` against what the clients and the system say."""

import json
import resource
import sys
import time
from itertools import islice

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.process import CHAT, MESSAGES, ask, serving, serving_puppet
from tests.server.sockets import Clients, whole_request
from tests.support.tiny_models import write_k3


def figures(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (each.name.removeprefix("colibri_"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }


def growth(server):
    """A function that tells how much a figure has grown from now on."""
    before = figures(server)
    return lambda *key: figures(server).get(key, 0) - before.get(key, 0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its experts are large beside the 4 KiB to which reads are rounded."""
    sizes = {"routed_expert_hidden_size": 512, "moe_intermediate_size": 512}
    return write_k3(tmp_path_factory.mktemp("k3"), **sizes)


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--expert-cache", 0) as server:
        yield server


def test_tokens_and_times_are_those_that_the_clients_saw(server):
    grown, started = growth(server), time.perf_counter()
    body = ask("Tell me more. " * 40, max_tokens=5, reasoning_effort="none")
    replies = [server.http.post(CHAT, json=body).json() for _ in range(2)]
    usages = [reply["usage"] for reply in replies]
    other = server.http.post(MESSAGES, json=body).json()["usage"]
    server.http.post(CHAT, json={})
    wall_s = time.perf_counter() - started

    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert grown("cached_tokens_total") == cached + other["cache_read_input_tokens"] > 0
    prompt = other["input_tokens"] + other["cache_read_input_tokens"]
    assert grown("prompt_tokens_total") == prompt + sum(usage["prompt_tokens"] for usage in usages)
    generated = sum(usage["completion_tokens"] for usage in usages) + other["output_tokens"]
    assert grown("generated_tokens_total") == generated
    assert grown("generations_total", "length") + grown("generations_total", "stop") == 3
    assert grown("first_token_seconds_count") == 3
    assert 0 < grown("first_token_seconds_sum") + grown("decode_seconds_total") < wall_s
    assert grown("responses_total", "400") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reads_are_those_that_the_system_and_the_config_give(server, model):
    process = psutil.Process(server.process.pid)
    body = {"prompt": [5], "max_tokens": 30, "temperature": 0}
    server.http.post("/v1/completions", json=body | {"prompt": [6]})  # It imports what it needs.
    grown, before = growth(server), process.io_counters().read_chars
    tokens = server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"]
    read = process.io_counters().read_chars - before

    assert grown("disk_bytes_total") == pytest.approx(read, rel=0.02)
    config = json.loads((model / "config.json").read_text())
    config = config.get("text_config", config)
    layers = config["num_hidden_layers"] - config["first_k_dense_replace"]
    needed = tokens * layers * config["num_experts_per_token"]
    assert grown("expert_hits_total") + grown("expert_misses_total") == needed


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these figures")
def test_the_process_is_as_the_system_sees_it(server):
    process = psutil.Process(server.process.pid)
    shown = {name: value for (name, *_), value in figures(server).items()}
    memory = process.memory_info()
    assert shown["process_resident_memory_bytes"] == pytest.approx(memory.rss, rel=0.05)
    assert shown["process_virtual_memory_bytes"] == pytest.approx(memory.vms, rel=0.05)
    assert shown["process_cpu_seconds_total"] == pytest.approx(sum(process.cpu_times()[:2]), abs=1)
    assert shown["process_start_time_seconds"] == pytest.approx(process.create_time(), abs=2)
    assert shown["process_open_fds"] == pytest.approx(process.num_fds(), abs=2)
    assert shown["process_max_fds"] == process.rlimit(resource.RLIMIT_NOFILE)[0]


def test_a_reply_that_its_client_leaves_is_counted(server):
    body = {"prompt": [7] * 9, "max_tokens": 4000, "temperature": 0, "stream": True}
    grown = growth(server)
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        seen = len(list(islice(filter(None, response.iter_lines()), 3)))
    server.wait_for(running=0, waiting=0)
    assert grown("generations_total", "cancelled") == 1
    assert (grown("prompt_tokens_total"), grown("first_token_seconds_count")) == (9, 1)
    assert seen - 1 <= grown("generated_tokens_total") < 4000
    assert grown("disk_bytes_total") > 0


def test_failed_and_unstarted_requests_count_what_was_done():
    with serving_puppet("--parallel", 1) as server:
        assert server.http.post(CHAT, json=ask("fail")).status_code == 500
        with Clients(server) as clients:
            clients.send(whole_request(CHAT, ask("hang")))
            server.wait_for(running=1, waiting=0)
            waiting = clients.send(whole_request(CHAT, ask("never started")))
            server.wait_for(running=1, waiting=1)
            waiting.close()
            server.wait_for(running=1, waiting=0)
        server.wait_for(running=0, waiting=0)
        shown = figures(server)
    assert shown["prompt_tokens_total",] == len("fail")
    assert shown["generated_tokens_total",] == len("hm") + 1 + len("one two")
    assert shown["first_token_seconds_count",] == 1
    assert (shown["generations_total", "error"], shown["generations_total", "cancelled"]) == (1, 2)
    assert (shown["responses_total", "500"], shown["responses_total", "499"]) == (1, 2)
