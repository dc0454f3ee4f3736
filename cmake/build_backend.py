"""scikit-build-core, which also asks for the tools that build Vulkan where they can be installed.

Markers in pyproject.toml cannot say so, as none tells the version of glibc.
"""

from packaging.tags import sys_tags
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

VULKAN_TOOLS = ["slangpy>=0.43.1,<0.44", "vulkan-object>=1.4.366,<1.5"]
SLANGPY_WHEELS = {
    f"cp3{minor}-cp3{minor}-manylinux_2_34_{processor}"
    for minor in range(11, 15)
    for processor in ("x86_64", "aarch64")
}

Settings = dict[str, str | list[str]] | None


def vulkan_tools() -> list[str]:
    return VULKAN_TOOLS if SLANGPY_WHEELS & {str(tag) for tag in sys_tags()} else []


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *vulkan_tools()]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *vulkan_tools()]
