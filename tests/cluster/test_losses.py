"""Workers that die, hang and come back."""

import shutil
import signal
import socket
import threading

import pytest

import colibri_py
from colibri_py.errors import CheckpointError, ComputeError
from colibri_py.models.families import build
from colibri_py.weights.sources.opening import open_source
from tests.cli.command import succeed
from tests.cluster.machines import cluster_in
from tests.engine.running import prompt
from tests.support.mock_hub import HUB_ID, mock_hub

pytestmark = pytest.mark.slow

OPTIONS = {"backend": "cpu", "exact": True, "threads": 1, "ctx": 512, "no_draft": True}
REPLY = {"max_tokens": 24, "temperature": 0, "logprobs": 0}


@pytest.fixture(scope="module")
def alone(tiny_k3):
    with colibri_py.load(tiny_k3, **OPTIONS) as model:
        return model.generate(prompt(20), **REPLY)


@pytest.fixture
def halves(tiny_k3, tmp_path):
    """The folders of shares 1/2 and 2/2, each pulled into a cache of its own."""
    folders = []
    for number in 1, 2:
        (cache := tmp_path / f"cache-{number}").mkdir()
        with mock_hub(cache) as hub:
            hub.files = {path.name: path.read_bytes() for path in tiny_k3.iterdir()}
            folders.append(succeed("pull", HUB_ID, "--share", f"{number}/2").stdout.strip())
    return folders


def interrupted(model, mishap):
    stream = model.stream(prompt(20), **REPLY)
    for _ in stream:
        if mishap and len(stream.ids) >= 4:
            assert not stream.is_over
            mishap()
            mishap = None
    return stream.result


@pytest.mark.parametrize("mishap", ["kill", "stop"])
def test_a_lost_worker_changes_nothing(mishap, tiny_k3, alone, tmp_path, caplog):
    with cluster_in(tmp_path) as cluster:
        cluster.start(tiny_k3)
        second = cluster.join(tiny_k3)
        with colibri_py.load(tiny_k3, **OPTIONS) as model:
            result = interrupted(model, getattr(second, mishap))
    assert (result.ids, result.logprobs) == (alone.ids, alone.logprobs)
    assert f"the worker at {second.address}" in caplog.text


def test_shares_alone_run_and_a_lost_one_is_named_until_it_joins_again(
    halves, alone, tmp_path, monkeypatch
):
    with pytest.raises(CheckpointError, match="holds only share 1/2"):
        colibri_py.load(halves[0], **OPTIONS)
    with cluster_in(tmp_path) as cluster:
        cluster.start(halves[0])
        with monkeypatch.context() as patch, pytest.raises(ComputeError, match="experts 6 to 11"):
            patch.delattr("colibri_py.engine.loader._ModelFiles")  # The trunk is never opened.
            colibri_py.load(halves[0], **OPTIONS)
        second = cluster.join(halves[1])
        with colibri_py.load(halves[0], **OPTIONS) as model:
            assert model.generate(prompt(20), **REPLY).logprobs == alone.logprobs
            with pytest.raises(ComputeError, match=rf"\.safetensors.*worker at {second.address}"):
                interrupted(model, second.kill)
            cluster.join(halves[1])
            assert model.generate(prompt(20), **REPLY).logprobs == alone.logprobs


def test_a_loaded_model_refuses_other_weights_at_the_same_ports(tiny_k3, tmp_path):
    source = open_source(other := shutil.copytree(tiny_k3, tmp_path / "other"), [])
    entry = build(source).manifest.experts[-1]
    codes = source.find(entry.parts(0).down, entry).codes
    content = bytearray(codes.path.read_bytes())
    content[codes.offset] ^= 1
    codes.path.write_bytes(content)
    loopback = "127.0.0.1", 0
    with socket.create_server(loopback) as one, socket.create_server(loopback) as two:
        ports = "--port", one.getsockname()[1], "--worker-port", two.getsockname()[1]
    with cluster_in(tmp_path) as cluster:
        first = cluster.start(tiny_k3, *ports)
        with colibri_py.load(tiny_k3, **OPTIONS) as model:
            first.kill()
            cluster.start(other, *ports)
            with pytest.raises(ComputeError, match="other weights in expert 0"):
                model.generate(prompt(20), **REPLY)


def test_ctrl_c_ends_the_cluster_and_close_ends_the_thread(tiny_k3, tmp_path):
    with cluster_in(tmp_path) as cluster:
        first, before = cluster.start(tiny_k3), set(threading.enumerate())
        with colibri_py.load(tiny_k3, **OPTIONS) as model:
            first.process.send_signal(signal.SIGINT)
            assert first.process.wait(30) == 130
            with pytest.raises(ComputeError, match="the cluster has ended"):
                model.generate(prompt(20), **REPLY)
        assert set(threading.enumerate()) <= before
    assert "Traceback" not in first.log.read_text()


def test_a_trunk_that_does_not_load_leaves_no_thread(tiny_k3, tmp_path):
    with cluster_in(tmp_path) as cluster:
        cluster.start(tiny_k3)
        before = set(threading.enumerate())
        with pytest.raises(ComputeError) as kept:
            colibri_py.load(tiny_k3, **OPTIONS, ram=0.001)
        assert kept.tb and set(threading.enumerate()) <= before
