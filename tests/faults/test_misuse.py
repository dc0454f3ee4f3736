"""No way of calling `load` or a `Model` crashes, hangs or changes a later answer."""

import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from colibri_py.errors import ColibriError, InputError
from tests.cli.command import TIMEOUT_S
from tests.faults.asking import PROMPT, answer, load, right_answer

USER = [{"role": "user", "content": "Hi"}]
ODD_VALUES = [object(), b"x", -1, 1.5j, float("nan"), [[]], {1: 2}, np.zeros(2), np.array(3)]
ODD_VALUES += [2**70, 10**400, 1e300, "\0", "\ud800"]

_FORKING = """
import gc, os, sys
from tests.faults.asking import PROMPT, answer, load
from colibri_py.errors import InputError

settings = {"threads": 2, "expert_cache": 0}
model = load(sys.argv[1], **settings)
expected = answer(model)
for drop in False, True:
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        continue
    try:
        answer(model)
    except InputError as error:
        print(error)
    if drop:
        model.close()
        del model
        gc.collect()
    assert answer(load(sys.argv[1], **settings)) == expected
    sys.exit()
assert answer(model) == expected
"""


@pytest.fixture(scope="module")
def expected(tiny_k3):
    return right_answer(tiny_k3)


@pytest.fixture
def model(tiny_k3):
    with load(tiny_k3, expert_cache=0) as loaded:
        yield loaded


def escaping_errors(call, names):
    """An odd value may be taken or refused, but only with an error of ours."""
    escaped = []
    for name, value in itertools.product(names.split(), ODD_VALUES):
        try:
            call(**{name: value})
        except ColibriError:
            pass
        except Exception as error:
            escaped.append(f"{name}={value!r}: {error!r}")
    return escaped


def test_odd_arguments_of_a_request(model, expected):
    def plain(prompt=PROMPT, max_tokens=1, **options):
        next(model.stream(prompt, max_tokens=max_tokens, **options))

    def chat(messages=USER, **options):
        model.stream_chat(messages, **options)

    escaped = escaping_errors(plain, "prompt max_tokens temperature top_k top_p min_p seed stop")
    escaped += escaping_errors(plain, "progress")
    escaped += escaping_errors(chat, "messages tools think tool_choice response_format")
    escaped += escaping_errors(model.logits, "ids")
    assert escaped == []
    assert answer(model) == expected


def test_odd_arguments_of_load(tiny_granite, tmp_path, monkeypatch):
    def load_and_close(folder=tiny_granite, **settings):
        load(folder, **settings).close()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    names = "folder backend bits exact threads chunk ctx expert_cache ram vram dirs cache_dir"
    assert escaping_errors(load_and_close, f"{names} reuse state_dir state_size yes progress") == []


def test_an_unknown_option_and_an_endless_prompt(model):
    with pytest.raises(InputError, match=r"no option 'temp'.*temperature"):
        model.generate(PROMPT, temp=1)
    with pytest.raises(InputError, match="more than the context"):
        model.generate(itertools.repeat(1))


def test_a_request_from_a_callback_is_refused_and_disturbs_nothing(model, expected):
    def meddle(fraction):
        for request in model.generate, model.logits:
            with pytest.raises(InputError, match="callback"):
                request([1, 2])

    stream = model.stream(PROMPT, progress=meddle, max_tokens=4, temperature=1, seed=0)
    list(stream)
    assert stream.ids == expected[0]


def test_close_from_a_callback(model):
    with pytest.raises(InputError, match="closed"):
        next(model.stream(PROMPT, progress=lambda _: model.close()))
    with pytest.raises(InputError, match="closed"):
        model.logits(PROMPT)


def test_close_from_another_thread_ends_a_prefill(model):
    closer = threading.Thread(target=model.close)

    def close_meanwhile(fraction):
        closer.start()  # a second call would raise
        with suppress(InputError):
            while True:
                model.stream(PROMPT)  # computes nothing, and raises once the model is closed

    with pytest.raises(InputError, match="closed"):
        next(model.stream(PROMPT, progress=close_meanwhile))
    closer.join(TIMEOUT_S)
    assert not closer.is_alive()


def test_threads_wait_for_each_other(model, expected):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, [model] * 6)) == [expected] * 6


def test_a_forked_child_is_refused_the_model_and_loads_its_own(tiny_k3, request):
    command = [sys.executable, "-c", _FORKING, tiny_k3]
    process = subprocess.run(
        command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("before a fork") == 2
