// Buffers and the windows onto them.
#include "python/bindings.h"

namespace colibri::python {

void bind_memory(nb::module_& module) {
  nb::class_<Buffer>(module, "Buffer")
      .def_static(
          "placeholder", [](Index size) { return std::make_shared<Buffer>(size); }, "size"_a)
      .def_prop_ro("size", &Buffer::size)
      .def_prop_ro("address", &Buffer::address)
      .def_prop_ro("host_visible", [](const Buffer& buffer) { return buffer.host() != nullptr; });

  nb::class_<Tensor>(module, "Tensor")
      .def(nb::init<std::shared_ptr<Buffer>, Index, Index, Index, Index>(), "buffer"_a, "offset"_a,
           "rows"_a, "cols"_a, "stride"_a)
      .def_ro("buffer", &Tensor::buffer)
      .def_ro("offset", &Tensor::offset)
      .def_ro("rows", &Tensor::rows)
      .def_ro("cols", &Tensor::cols)
      .def_ro("stride", &Tensor::stride)
      .def_prop_ro("contiguous", &Tensor::contiguous);

  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<std::shared_ptr<Buffer>, const MatrixLayout&>(), "buffer"_a, "layout"_a)
      .def_ro("buffer", &Matrix::buffer)
      .def_ro("layout", &Matrix::layout);
}

}  // namespace colibri::python
