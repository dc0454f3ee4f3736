"""After an interruption, or a want of memory or disk, the next try is right."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from colibri_py.engine.placement import Placement
from colibri_py.engine.selection import trust
from colibri_py.errors import CheckpointError, ComputeError, DeviceError, InputError
from colibri_py.options import Settings
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.forward import ForwardPass
from colibri_py.state import file as snapshot_file
from colibri_py.tools.convert import Conversion
from tests.cli.command import TIMEOUT_S
from tests.engine.pretend_gpu import PretendGpu
from tests.faults.asking import PROMPT, answer, load, right_answer

_BOOKKEEPING = tuple(f"colibri_py/{package}/" for package in ("engine", "generate", "state"))
_KILLED_WHILE_SAVING = """
import os, pathlib, signal, sys
from tests.faults.asking import answer, load

model = load(sys.argv[1], state_dir=sys.argv[2])
pathlib.Path.replace = lambda source, target: os.kill(os.getpid(), signal.SIGKILL)
answer(model)
"""
DISK_FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture(params=["tiny_k3", "tiny_granite"])
def folder(request):
    return request.getfixturevalue(request.param)


@contextmanager
def failing(owner, name, error, after=0):
    """The function raises once, after so many calls. Yields a list that then holds the error."""
    function, calls, raised = getattr(owner, name), itertools.count(), []

    def flaky(*arguments, **options):
        if next(calls) == after:
            raised.append(error)
            raise error
        return function(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, flaky)
        yield raised


def interrupted_at_call(number, work):
    """Whether `work` got as far as that call into the bookkeeping, where Ctrl-C then came."""
    calls = itertools.count()

    def trace(frame, event, argument):
        code = frame.f_code
        is_ours = any(package in code.co_filename for package in _BOOKKEEPING)
        if is_ours and code.co_name.isidentifier() and next(calls) == number:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.slow
def test_ctrl_c_throughout_a_request(folder):
    expected = right_answer(folder, chunk=4)
    with load(folder, chunk=4) as model:
        for number in itertools.count(step=3):
            owner = {"owner": str(number)}  # so that each try starts from the same snapshots
            model.generate([*PROMPT[:5], 1], max_tokens=1, **owner)
            request = partial(model.generate, PROMPT, max_tokens=2, **owner)
            if not interrupted_at_call(number, request):
                break
            assert answer(model, **owner) == expected, number
            model._engine.snapshots.clear()
    assert number > 50


def test_a_stream_goes_on_after_ctrl_c_at_any_call_of_its_first_token(tiny_k3):
    """Its whole prompt is in a snapshot, so there is no batch to commit."""
    with load(tiny_k3) as model:
        expected = model.generate(PROMPT, max_tokens=2, seed=0).ids
        for number in itertools.count():
            stream = model.stream(PROMPT, max_tokens=2, seed=0)
            if not interrupted_at_call(number, stream.__next__):
                break
            try:
                assert stream.run_to_end().ids == expected, number
            except InputError as error:
                assert "in the middle of a token" in str(error)
    assert number > 20


def test_a_second_ctrl_c_while_clearing_up(tiny_k3):
    with load(tiny_k3, expert_cache=0) as model:
        with (
            failing(Backend, "write", KeyboardInterrupt(), after=3),
            failing(Placement, "abandon", KeyboardInterrupt()) as raised,
            pytest.raises(KeyboardInterrupt),
        ):
            answer(model)
        assert raised
        assert answer(model) == right_answer(tiny_k3)


def test_ctrl_c_while_the_cpu_takes_over_from_a_gpu(folder, monkeypatch):
    expected = right_answer(folder)
    gpu = PretendGpu()
    monkeypatch.setattr(
        "colibri_py.engine.loader.start_on_best_backend", lambda settings, start: start(gpu, trust)
    )
    with load(folder, reuse=True) as model:
        stream = model.stream(PROMPT)
        next(stream)
        with (
            failing(ForwardPass, "run", KeyboardInterrupt(), after=1),
            failing(gpu, "write", DeviceError("out of memory")),
            pytest.raises(KeyboardInterrupt),
        ):
            next(stream)
        longer = [*PROMPT, 5, 6]
        monkeypatch.undo()
        assert answer(model, longer) == right_answer(folder, longer)
        assert answer(model) == expected


@pytest.mark.parametrize("bits", [8, 16], ids=["preparing", "loading"])
def test_ctrl_c_during_a_start(tiny_granite, tmp_path, bits):
    def late_interrupt(fraction):
        if fraction > 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(tiny_granite, bits=bits, cache_dir=tmp_path, progress=late_interrupt)
    assert not list(tmp_path.rglob("*.safetensors*"))
    rerun = right_answer(tiny_granite, bits=bits, cache_dir=tmp_path)
    assert rerun == right_answer(tiny_granite, bits=bits)


@pytest.mark.parametrize(
    ("name", "error"), [("_allocate", ComputeError("out of memory")), ("read_bytes", MemoryError())]
)
def test_memory_runs_out_during_a_request(folder, tmp_path, name, error):
    """At every third call, until the request makes no more."""
    expected = right_answer(folder)
    for after in itertools.count(step=3):
        with load(folder, state_dir=tmp_path / str(after)) as model:
            with failing(Backend, name, error, after) as raised, suppress(type(error)):
                assert answer(model) == expected
            if not raised:
                break
            assert answer(model) == expected
    assert after >= 9


def test_the_disk_fills_while_preparing(tiny_granite, tmp_path, caplog):
    expected = right_answer(tiny_granite, bits=8)
    with failing(os, "pwrite", DISK_FULL, after=5):
        assert right_answer(tiny_granite, bits=8, cache_dir=tmp_path) == expected
    assert "No space left" in caplog.text
    assert not list(tmp_path.rglob("*.safetensors*"))
    assert right_answer(tiny_granite, bits=8, cache_dir=tmp_path) == expected


def test_a_prepared_file_cut_short_in_mid_run(tiny_granite, tmp_path):
    settings = {"bits": 8, "cache_dir": tmp_path, "expert_cache": 0}
    with load(tiny_granite, **settings) as model:
        expected = answer(model)
        (prepared,) = tmp_path.rglob("*.safetensors")
        content = prepared.read_bytes()
        os.truncate(prepared, 4096)
        with pytest.raises(CheckpointError, match=prepared.name):
            answer(model, PROMPT[::-1])
        prepared.write_bytes(content)
        assert answer(model) == expected


@pytest.mark.parametrize(
    ("error", "raised"), [(DISK_FULL, InputError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_conversion_that_was_stopped_is_refused_and_then_finished(
    tiny_granite, tmp_path, error, raised
):
    conversion = Conversion(tiny_granite, Settings(bits=8, threads=1))
    with failing(os, "pwrite", error, after=5), pytest.raises(raised):
        conversion.write(tmp_path, lambda fraction: None)
    with pytest.raises(CheckpointError, match="convert"):
        load(tmp_path, bits=8)
    conversion.write(tmp_path, lambda fraction: None)
    assert right_answer(tmp_path, bits=8) == right_answer(tiny_granite, bits=8)


def test_the_disk_fills_while_a_snapshot_is_saved(tiny_k3, tmp_path, caplog):
    expected = right_answer(tiny_k3)
    with failing(snapshot_file, "write", DISK_FULL):
        assert right_answer(tiny_k3, state_dir=tmp_path) == expected
    assert "No space left" in caplog.text
    assert not list(tmp_path.glob("*partial"))
    assert right_answer(tiny_k3, state_dir=tmp_path) == expected


def test_a_kill_while_a_snapshot_is_saved(tiny_k3, tmp_path, request):
    command = [sys.executable, "-c", _KILLED_WHILE_SAVING, tiny_k3, tmp_path]
    process = subprocess.run(command, cwd=request.config.rootpath, timeout=TIMEOUT_S)
    assert process.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("*partial"))
    assert right_answer(tiny_k3, state_dir=tmp_path) == right_answer(tiny_k3)
