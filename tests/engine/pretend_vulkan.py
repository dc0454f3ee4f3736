"""A machine with several Vulkan devices, each of which is the CPU underneath."""

from types import SimpleNamespace

from colibri_py import _native
from colibri_py.errors import DeviceError

DEVICES = {
    "software": ("llvmpipe", "software", 64e9, ""),
    "integrated": ("AMD Radeon 780M", "integrated", 48e9, ""),
    "small": ("Intel Arc A380", "discrete", 6e9, ""),
    "large": ("AMD Radeon RX 7900 XTX", "discrete", 24e9, ""),
    "old": ("GeForce GTX 660", "discrete", 32e9, "it lacks shaderFloat16"),
}


def pretend_vulkan(monkeypatch, *names, dead=(), built=("vulkan",)):
    """Gives the list to which each start adds its device's name and its folder for pipelines."""
    fields, starts = ("name", "kind", "memory", "unfit"), []
    devices = [
        SimpleNamespace(index=index, **dict(zip(fields, DEVICES[name], strict=True)))
        for index, name in enumerate(names)
    ]

    def gpu_backend(backend, exact, device=0, cache_folder=None):
        name = names[device] if backend == "vulkan" else backend
        starts.append((name, cache_folder))
        if name in dead:
            raise DeviceError(f"{name} does not answer")
        return _native.cpu_backend(1, True, _native.instruction_sets()[0])

    monkeypatch.setattr(_native, "built_gpu_backends", lambda: list(built))
    monkeypatch.setattr(_native, "metal_is_emulated", lambda: False)
    monkeypatch.setattr(_native, "vulkan_devices", lambda: devices)
    monkeypatch.setattr(_native, "gpu_backend", gpu_backend)
    monkeypatch.setattr("colibri_py.runtime.vulkan.has_gpu_driver", lambda: True)
    return starts
