"""Which of a machine's Vulkan devices to take."""

from colibri_py import _native
from colibri_py._native import VulkanDevice
from colibri_py.errors import DeviceError
from colibri_py.runtime.machine import has_gpu_driver

_BEST_KIND_FIRST = ("discrete", "integrated", "virtual", "other", "software")
_INDEX_DIGITS = 2  # a longer number, such as 4090, is part of a name


def real_gpus() -> list[VulkanDevice]:
    """Those that may be taken unasked, the best first. Raises DeviceError if there are none."""
    # Listing them loads every installed driver, and the software one brings all of LLVM.
    if not has_gpu_driver():
        raise DeviceError("this machine has no GPU")
    return _usable([device for device in _native.vulkan_devices() if not is_software(device)])


def usable_devices() -> list[VulkanDevice]:
    """As `real_gpus`, and then the software devices."""
    return _usable(_native.vulkan_devices())


def find_device(wanted: int | str | None) -> VulkanDevice:
    """The device with this number or this in its name, or else the best. Raises DeviceError."""
    if wanted is None:
        return usable_devices()[0]
    devices, text = _native.vulkan_devices(), str(wanted).casefold()
    if text.isdecimal() and len(text) <= _INDEX_DIGITS:
        found = [device for device in devices if device.index == int(text)]
    else:
        found = [device for device in devices if text in device.name.casefold()]
    if len(found) != 1:
        matches = "several of Vulkan's devices" if found else "none of Vulkan's devices"
        listed = "; ".join(map(_described, devices)) or "it has none"
        raise DeviceError(f"gpu {wanted!r} matches {matches}: {listed}")
    return _usable(found)[0]


def is_software(device: VulkanDevice) -> bool:
    """Such a device runs on the CPU, far more slowly than the CPU's own kernels."""
    return device.kind == "software"


def refusal(device: VulkanDevice) -> str:
    return f"Vulkan's device {device.index}, {device.name}, cannot run colibri: {device.unfit}"


def _usable(devices: list[VulkanDevice]) -> list[VulkanDevice]:
    usable = [device for device in devices if not device.unfit]
    if not usable:
        raise DeviceError("; ".join(map(refusal, devices)) or "Vulkan finds no GPU")
    return sorted(usable, key=lambda device: (_BEST_KIND_FIRST.index(device.kind), -device.memory))


def _described(device: VulkanDevice) -> str:
    return f"{device.index} is {device.name} ({device.kind}, {device.memory / 1e9:.1f} GB)"
