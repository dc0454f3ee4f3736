"""What test_vulkan_device.py has a Vulkan device do, each scene in a process under the shim."""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest

from colibri_py import _native, ops
from colibri_py.errors import ComputeError, DeviceError, InputError
from colibri_py.options import Settings
from colibri_py.runtime.backend import gpu_backend
from colibri_py.selfcheck.compare import compare_kernels
from colibri_py.selfcheck.tolerance import Tolerance
from tests.drives.reading import collect
from tests.engine.running import assert_same_bits, load_engine
from tests.gpu.vulkan_shim import count

MIB = 1 << 20
rng = np.random.default_rng(0)


def is_validated():
    """The loader says nothing about a layer that it was asked for and cannot find."""
    return "khronos_validation" in Path("/proc/self/maps").read_text()


def noise(size):
    return rng.integers(0, 256, size, np.uint8)


def content(gpu, buffer):
    return gpu.read_bytes(buffer, 0, buffer.size)


def program(gpu, *scalings):
    """Each is an input, a factor and an output."""
    recording = _native.Recording()
    for scaling in scalings:
        recording.scale(*scaling)
    return gpu.compile(recording)


def filled(gpu, rows=1, cols=64):
    values = rng.standard_normal((rows, cols), np.float32)
    tensor = gpu.tensor(rows, cols)
    gpu.write(tensor, values)
    return tensor, values


def spent(gpu, work):
    before = gpu.counters()
    work()
    return {name: total - before.get(name, 0) for name, total in gpu.counters().items()}


def copies_keep_their_order(gpu):
    buffer, expected = gpu.buffer(21 * MIB + 3), np.zeros(21 * MIB + 3, np.uint8)
    tensor, _ = filled(gpu)
    program(gpu, (tensor, 2, tensor))()  # so that shared memory cannot be written at once
    # More than the staging ring, odd bytes, none, and more small ones than a submission gathers.
    ranges = [(1, 20 * MIB + 1), (8, 64), (9, 3), (0, 0), (20 * MIB, MIB + 3), (4, 8192)]
    for offset, size in ranges + [(12 * index, 16) for index in range(150)]:
        expected[offset : offset + size] = noise(size)
        gpu.write_bytes(buffer, offset, expected[offset : offset + size])
    assert np.array_equal(gpu.read_bytes(buffer, 7, 101), expected[7:108])
    assert np.array_equal(content(gpu, buffer), expected)


def runs_see_the_writes_before_them(gpu):
    x, outs = gpu.tensor(1, 64), [gpu.tensor(1, 64) for _ in range(3)]
    runs, values = [program(gpu, (x, 2, out)) for out in outs], rng.random((3, 1, 64), np.float32)
    for run, each in zip(runs, values, strict=True):
        gpu.write(x, each)
        run()
    assert np.array_equal([gpu.read(out) for out in outs], 2 * values)


def blocks_are_zeroed_and_apart(gpu):
    sizes = [0, 1, 255, 4096, 5000, 70_001, MIB + 1]
    live = []
    for _ in range(60):
        buffer = gpu.buffer(int(rng.choice(sizes)))
        assert buffer.address % (4096 if buffer.size >= 4096 else 256) == 0
        assert buffer.host_visible == gpu.uses_host_memory
        assert not content(gpu, buffer).any()
        live.append((buffer, noise(buffer.size)))
        gpu.write_bytes(buffer, 0, live[-1][1])
        if rng.random() < 0.4:
            live.pop(rng.integers(len(live)))
    assert all(np.array_equal(content(gpu, buffer), written) for buffer, written in live)
    assert count("allocations") <= 3  # a slab, and a ring for each of two streams


def a_buffer_outlives_its_work(gpu):
    room = gpu.gpu_room()
    (x, values), out = filled(gpu, 9, MIB // 4), gpu.tensor(9, MIB // 4)
    corner = x.row_range(8, 1).columns(0, 64), 2, out.row_range(0, 1).columns(0, 64)
    program(gpu, corner)()
    del x, corner
    assert np.array_equal(gpu.read(out)[0, :64], 2 * values[8, :64])
    program(gpu, (out.columns(0, 64), 2, out.columns(0, 64)))()
    del out
    assert gpu.gpu_room() == room


def a_token_takes_two_submissions(gpu):
    (x, values), (other, _), y, z = filled(gpu), filled(gpu), gpu.tensor(1, 64), gpu.tensor(1, 64)
    run = program(gpu, *[(x, 2, y), (other, 1, other), (y, 2, z)] * 80)
    first = spent(gpu, run)
    assert (first["recorded_command_buffers"], first["recorded_barriers"]) == (1, 159)
    gpu.wait()

    def token():
        gpu.write(x, 3 * values)
        gpu.write(other, values)
        run()
        assert np.array_equal(gpu.read(z), 4 * (3 * values))

    before, work = count("submissions"), spent(gpu, token)
    assert count("submissions") - before == (1 if gpu.uses_host_memory else 2)
    assert (work["command_buffers"], work["recorded_command_buffers"], work["waits"]) == (1, 0, 1)
    assert (work["bytes_to_device"], work["bytes_from_device"]) == (512, 256)
    assert work["gpu_busy_ns"] > 0


def more_runs_than_clocks_may_queue(gpu):
    x, values = filled(gpu)
    run = program(gpu, (x, -1, x))
    for _ in range(601):
        run()
    assert np.array_equal(gpu.read(x), -values)


def everyday(kind):
    gpu = gpu_backend("vulkan")
    assert gpu.facts()["kind"] == kind
    copies_keep_their_order(gpu)
    runs_see_the_writes_before_them(gpu)
    blocks_are_zeroed_and_apart(gpu)
    a_buffer_outlives_its_work(gpu)
    a_token_takes_two_submissions(gpu)
    more_runs_than_clocks_may_queue(gpu)
    with pytest.raises(InputError, match="a buffer of this backend"):
        content(gpu, _native.Buffer.placeholder(4))


def uploads(is_pinned):
    gpu = gpu_backend("vulkan")
    size = 18 * MIB + 4  # more than the ring that unpinned memory passes through
    source, target, uploader = gpu.pinned_buffer(size + 5), gpu.buffer(size), gpu.uploader()
    assert source.host_visible and not target.host_visible
    new = rng.random(size // 4, np.float32)
    gpu.write_bytes(source, 5, new)
    x, old = _native.Tensor(target, 0, 1, 64, 64), rng.random((1, 64), np.float32)
    before, after = gpu.tensor(1, 64), gpu.tensor(1, 64)
    first, second = program(gpu, (x, 2, before)), program(gpu, (x, 2, after))
    copies = count("copy_submissions")

    gpu.write(x, old)
    first()
    uploader.start(source, 5, target, 0, size)
    del source
    uploader.join()
    second()

    assert np.array_equal(gpu.read(before), 2 * old)
    assert np.array_equal(gpu.read(after)[0], 2 * new[:64])
    assert np.array_equal(content(gpu, target).view(np.float32), new)
    assert count("copy_submissions") > copies
    assert gpu.counters()["unpinned_upload_bytes"] == (0 if is_pinned else size)
    assert gpu.peak_vram_bytes() == size + 512


def threads_store_at_once(path):
    gpu, stored = gpu_backend("vulkan"), noise(24 * MIB)
    Path(path).write_bytes(stored)
    buffer, step = gpu.buffer(stored.size), 3 * MIB
    reads = [_native.Transfer.copy(path, at, step, buffer, at) for at in range(0, 24 * MIB, step)]
    reader = _native.Reader(4, False)
    for ticket, read in enumerate(reads):
        reader.submit(ticket, [read])
    collect(reader, len(reads))
    assert gpu.counters()["bytes_to_device"] == stored.size
    assert np.array_equal(content(gpu, buffer), stored)


def memory_runs_out(room_mib, largest_mib):
    gpu = gpu_backend("vulkan")
    assert gpu.gpu_room() == room_mib * MIB
    assert gpu.largest_buffer == largest_mib * MIB - 4096
    with pytest.raises(ComputeError, match="holds at most"):
        gpu.buffer(gpu.largest_buffer + 1)
    held = []
    with pytest.raises(ComputeError, match="out of memory") as caught:
        while True:
            held.append(gpu.buffer(9 * MIB))
    assert caught.type is ComputeError
    assert 9 * len(held) > room_mib - 18
    # The last is in an integrated GPU's second heap.
    written = noise(9 * MIB)
    gpu.write_bytes(held[-1], 0, written)
    assert np.array_equal(content(gpu, held[-1]), written)
    held.pop()
    assert gpu.buffer(MIB).size  # though no whole slab fits


def launches_are_cut():
    gpu = gpu_backend("vulkan")
    x, values = filled(gpu, 200, 256)
    run = program(gpu, (x, 2, x))
    parts = []
    for _ in range(5):
        parts.append(spent(gpu, run)["command_buffers"])
        gpu.wait()
    assert parts[0] == 1 < parts[-1]
    assert np.array_equal(gpu.read(x), 32 * values)


def arguments_arrive(is_pushed):
    gpu = gpu_backend("vulkan")
    x, values = filled(gpu)
    before = count("pushes")
    program(gpu, (x, 2, x), (x, 3, x))()
    assert np.array_equal(gpu.read(x), values * 2 * 3)
    assert count("pushes") - before == 2 * is_pushed


def a_model_pushes_some(folder):
    def run(backend):
        engine = load_engine(Path(folder), Settings(backend=backend, exact=True, ctx=64))
        return engine.forward([1, 2]), engine.counters()

    logits, counters = run("vulkan")
    assert_same_bits(logits, run("cpu")[0])
    assert counters["kernel_launches"] / 4 < count("pushes") < counters["kernel_launches"]


def the_device_is_lost():
    gpu = gpu_backend("vulkan")
    (x, values), uploader, source = filled(gpu), gpu.uploader(), gpu.pinned_buffer(4)
    run = program(gpu, (x, 2, x))
    ctypes.CDLL(None).setenv(b"VULKAN_SHIM_LOST_AT", b"%d" % (count("submissions") + 2), 1)
    run()
    uses = [run, run, gpu.wait, lambda: gpu.read(x), lambda: gpu.write(x, values)]
    uses += [lambda: gpu.buffer(4), lambda: program(gpu, (x, 2, x)), gpu.uploader, uploader.join]
    for use in [*uses, lambda: uploader.start(source, 0, x.buffer, 0, 4)]:
        with pytest.raises(DeviceError, match="could not submit work: the device was lost"):
            use()
    runs_see_the_writes_before_them(gpu_backend("vulkan"))


def it_is_unfit():
    (device,) = _native.vulkan_devices()
    assert device.unfit == "it lacks shaderInt64, shaderFloat16"
    with pytest.raises(DeviceError, match="it lacks shaderInt64"):
        _native.gpu_backend("vulkan", False)
    with pytest.raises(DeviceError, match="no device 1"):
        _native.gpu_backend("vulkan", False, 1)


def denormals(flushes_floats, keeps_halves):
    gpu_backend("vulkan")
    assert (count("mode 4460 32"), count("mode 4459 16")) == (flushes_floats, keeps_halves)
    assert count("mode 4462 32") == count("mode 4461 32") == 1


def cache(folder, is_read):
    gpu = gpu_backend("vulkan", pipelines=Path(folder))
    runs_see_the_writes_before_them(gpu)
    assert (count("cache_bytes") > 0) == is_read
    assert gpu.facts()["pipelines"] == "2"  # the probe, and one for three programs
    runs_see_the_writes_before_them(gpu_backend("vulkan"))
    assert gpu.facts()["pipelines"] == "2"


def kernels_are_foreseen():
    gpu = gpu_backend("vulkan")
    x, values = filled(gpu)
    program(gpu.rehearsal(), (x, 2, x))()
    assert np.array_equal(gpu.read(x), values)
    assert (gpu.facts()["pipelines"], gpu.counters()["kernel_launches"]) == ("1", 0)
    ops.add(values, values, backend=gpu)
    assert gpu.facts()["pipelines"] == "3"  # the probe, the sum, and the scaling along with it
    program(gpu, (x, 2, x))()
    assert np.array_equal(gpu.read(x), 2 * values)
    assert gpu.facts()["pipelines"] == "3"


def a_foreseen_kernel_is_refused(threads):
    gpu = gpu_backend("vulkan")
    (refused, _), (x, values) = filled(gpu, cols=threads), filled(gpu)
    program(gpu.rehearsal(), (refused, 2, refused))
    program(gpu, (x, 2, x))()
    assert np.array_equal(gpu.read(x), 2 * values)
    with pytest.raises(DeviceError, match="compile the kernel cb_scale"):
        program(gpu, (refused, 2, refused))


def checks_are_compiled_ahead():
    gpu = gpu_backend("vulkan", exact=True)
    reference, tolerance = ops.cpu_backend(exact=True), Tolerance.of("vulkan", exact=True)
    first = next(compare_kernels(gpu, reference, tolerance, []))
    assert first.passed and first.kernels == ("cb_add",)
    assert gpu.counters()["kernel_launches"] == 1
    assert int(gpu.facts()["pipelines"]) >= 5  # the probe, and the batch of a single thread


def a_child_leaves_the_gpu_alone():
    gpu = gpu_backend("vulkan")
    x, values = filled(gpu)
    run = program(gpu, (x, 2, x))
    run()
    if (child := os.fork()) == 0:
        del gpu, x, run
        with pytest.raises(DeviceError, match="forked"):
            gpu_backend("vulkan")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(gpu.read(x), 2 * values)
