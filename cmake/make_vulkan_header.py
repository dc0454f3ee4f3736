"""Writes Vulkan's C header with Khronos's own generator, so that a build needs no SDK."""

import sys
from importlib.resources import files
from pathlib import Path

from vulkan_object.cgenerator import CGeneratorOptions, COutputGenerator
from vulkan_object.reg import Registry
from vulkan_object.vkconventions import VulkanConventions

EXTENSIONS = (
    "VK_AMD_shader_core_properties",
    "VK_EXT_external_memory_host",
    "VK_EXT_memory_budget",
    "VK_KHR_cooperative_matrix",
    "VK_NV_shader_sm_builtins",
)
# In place of vk_platform.h. On 64-bit Linux, Vulkan has the usual calling convention.
OPENING = [
    "#include <stddef.h>",
    "#include <stdint.h>",
    "#define VKAPI_ATTR",
    "#define VKAPI_CALL",
    "#define VKAPI_PTR",
    "#define VK_NO_PROTOTYPES",
]


def write_header(path: Path) -> None:
    extensions = f"^({'|'.join(EXTENSIONS)})$"
    options = CGeneratorOptions(
        conventions=VulkanConventions(),
        directory=str(path.parent),
        filename=path.name,
        apiname="vulkan",
        versions=".*",
        emitversions=".*",
        addExtensions=extensions,
        emitExtensions=extensions,
        prefixText=OPENING,
        protectFeature=False,
        protectProto="#ifndef",
        protectProtoStr="VK_NO_PROTOTYPES",
        apientryp="VKAPI_PTR *",
    )
    registry = Registry(COutputGenerator(diagFile=None), options)
    registry.loadFile(str(files("vulkan_object") / "vk.xml"))
    registry.apiGen()
    path.write_text(path.read_text().replace('#include "vk_platform.h"\n', ""))


if __name__ == "__main__":
    write_header(Path(sys.argv[1]))
