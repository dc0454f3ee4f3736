#include <nanobind/stl/filesystem.h>

#include "cpu/cpu_backend.h"
#include "gpu/gpu_backend.h"
#include "python/bindings.h"

namespace colibri::python {

void bind_backends(nb::module_& module) {
  nb::class_<Program>(module, "Program").def("run", &Program::run, WithoutGil());

  nb::class_<Uploader>(module, "Uploader")
      .def("start", &Uploader::start, "source"_a, "source_offset"_a, "target"_a, "target_offset"_a,
           "size"_a, WithoutGil())
      .def("join", &Uploader::join);

  nb::class_<MemoryLimits>(module, "MemoryLimits")
      .def_ro("free", &MemoryLimits::free)
      .def_ro("largest_buffer", &MemoryLimits::largest_buffer)
      .def_ro("unified", &MemoryLimits::unified);

  nb::class_<gpu::MacMemory>(module, "MacMemory")
      .def_ro("total", &gpu::MacMemory::total)
      .def_ro("anonymous", &gpu::MacMemory::anonymous)
      .def_ro("purgeable", &gpu::MacMemory::purgeable)
      .def_ro("wired", &gpu::MacMemory::wired)
      .def_ro("compressor", &gpu::MacMemory::compressor);

  nb::class_<gpu::VulkanDevice>(module, "VulkanDevice")
      .def_ro("index", &gpu::VulkanDevice::index)
      .def_ro("name", &gpu::VulkanDevice::name)
      .def_ro("kind", &gpu::VulkanDevice::kind)
      .def_ro("memory", &gpu::VulkanDevice::memory)
      .def_ro("unfit", &gpu::VulkanDevice::unfit);

  const auto write = [](Backend& backend, const std::shared_ptr<Buffer>& buffer, Index offset,
                        const ConstByteArray& bytes) {
    backend.write(buffer, offset, ConstBytes(bytes.data(), bytes.size()));
  };
  const auto read = [](Backend& backend, const std::shared_ptr<Buffer>& buffer, Index offset,
                       const ByteArray& bytes) {
    backend.read(buffer, offset, Bytes(bytes.data(), bytes.size()));
  };
  nb::class_<Backend>(module, "Backend")
      .def_prop_ro("description", &Backend::description)
      .def("counters", &Backend::counters)
      .def("facts", &Backend::facts)
      .def("tile_sides", &Backend::tile_sides)
      .def("use_tile_side", &Backend::use_tile_side, "side"_a)
      .def("memory_limits", &Backend::memory_limits)
      .def("allocate", &Backend::allocate, "size"_a)
      .def("allocate_pinned", &Backend::allocate_pinned, "size"_a, WithoutGil())
      .def("make_uploader", &Backend::make_uploader)
      .def("compile", &Backend::compile, "recording"_a)
      .def("foresee", &Backend::foresee, "recording"_a)
      .def("write", write, "buffer"_a, "offset"_a, "bytes"_a, WithoutGil())
      .def("read", read, "buffer"_a, "offset"_a, "bytes"_a.noconvert(), WithoutGil())
      .def("wait", &Backend::wait, WithoutGil());

  module.def("instruction_sets", cpu::instruction_sets);
  module.def("cpu_backend", cpu::make_backend, "threads"_a, "exact"_a, "instruction_set"_a);
  module.def("built_gpu_backends", gpu::built_backends);
  module.def("why_no_cuda", gpu::why_no_cuda);
  module.def("why_no_vulkan", gpu::why_no_vulkan);
  module.def("vulkan_devices", gpu::vulkan_devices, WithoutGil());
  module.def("mac_memory", gpu::mac_memory);
  module.def("metal_is_emulated", gpu::metal_is_emulated);
  module.def("gpu_backend", gpu::make_backend, "name"_a, "exact"_a, "device"_a = 0,
             "cache_folder"_a = nb::none(), WithoutGil());
  module.def("count_gpu_temporaries", gpu::count_temporaries, "recording"_a, "exact"_a);
  module.def("compile_metal_kernels", gpu::compile_kernels, WithoutGil());
}

}  // namespace colibri::python
