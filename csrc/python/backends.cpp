#include "cpu/cpu_backend.h"
#include "python/bindings.h"

namespace colibri::python {

void bind_backends(nb::module_& module) {
  nb::class_<Program>(module, "Program").def("run", &Program::run, WithoutGil());

  const auto compile = [](Backend& backend, const Recording& recording) {
    return backend.compile(recording.operations);
  };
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
      .def("allocate", &Backend::allocate, "size"_a, "sparse"_a)
      .def("compile", compile, "recording"_a)
      .def("write", write, "buffer"_a, "offset"_a, "bytes"_a, WithoutGil())
      .def("read", read, "buffer"_a, "offset"_a, "bytes"_a.noconvert(), WithoutGil())
      .def("wait", &Backend::wait, WithoutGil());

  module.def("instruction_sets", cpu::instruction_sets);
  module.def("cpu_backend", cpu::make_backend, "threads"_a, "exact"_a, "instruction_set"_a);
}

}  // namespace colibri::python
