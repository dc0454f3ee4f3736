// Weight formats, and conversions of matrices in this process's memory.
#include "core/errors.h"
#include "core/lattice.h"
#include "cpu/instruction_sets.h"
#include "python/bindings.h"

namespace colibri::python {
namespace {

using FloatRows = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using ConstFloatRows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void require_room(const MatrixLayout& layout, std::size_t bytes) {
  require(layout.end() <= static_cast<Index>(bytes), "matrix", layout.end(), " bytes, got ", bytes);
}

void encode(const ConstFloatRows& values, const MatrixLayout& layout, const ByteArray& out) {
  require_room(layout, out.size());
  const auto stored = MatrixLayout::packed(Format::kF32, values.shape(0), values.shape(1), 0);
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(values.data());
  cpu::best_kernels().convert({bytes, stored}, {out.data(), layout});
}

void decode(const ConstByteArray& bytes, const MatrixLayout& layout, const FloatRows& out) {
  require_room(layout, bytes.size());
  require(static_cast<Index>(out.size()) == layout.rows * layout.cols, "decode",
          "an output of the matrix's shape");
  const cpu::Kernels& kernels = cpu::best_kernels();
  for (Index row = 0; row < layout.rows; ++row) {
    kernels.decode_row({bytes.data(), layout}, row, out.data() + row * layout.cols);
  }
}

void rotate_in_place(const FloatRows& rows) {
  const std::vector<float> factors = lattice::rotation_factors(rows.shape(1));
  const cpu::Kernels& kernels = cpu::best_kernels();
  for (std::size_t row = 0; row < rows.shape(0); ++row) {
    float* values = rows.data() + row * factors.size();
    kernels.rotate(values, factors, values);
  }
}

}  // namespace

void bind_formats(nb::module_& module) {
  nb::enum_<Format>(module, "Format", nb::is_arithmetic())
      .value("F32", Format::kF32)
      .value("INT8_ROW", Format::kInt8Row)
      .value("INT4_GROUPED", Format::kInt4Grouped)
      .value("LATTICE", Format::kLattice)
      .value("MXFP4", Format::kMxfp4)
      .value("FP8", Format::kFp8)
      .value("BF16", Format::kBf16)
      .value("F16", Format::kF16)
      .value("Q8", Format::kQ8)
      .value("Q4", Format::kQ4);

  nb::class_<MatrixLayout>(module, "MatrixLayout")
      .def_static("packed", &MatrixLayout::packed, "format"_a, "rows"_a, "cols"_a, "group"_a = 0)
      .def("placed", &MatrixLayout::placed, "codes"_a, "scales"_a)
      .def("row_range", &MatrixLayout::row_range, "first"_a, "count"_a)
      .def_ro("format", &MatrixLayout::format)
      .def_ro("rows", &MatrixLayout::rows)
      .def_ro("cols", &MatrixLayout::cols)
      .def_ro("group", &MatrixLayout::group)
      .def_ro("codes", &MatrixLayout::codes)
      .def_ro("scales", &MatrixLayout::scales)
      .def_prop_ro("code_row_bytes", &MatrixLayout::code_row_bytes)
      .def_prop_ro("scale_row_bytes", &MatrixLayout::scale_row_bytes)
      .def_prop_ro("end", &MatrixLayout::end);

  module.def("encode", encode, "values"_a, "layout"_a, "out"_a.noconvert(), WithoutGil());
  module.def("decode", decode, "bytes"_a, "layout"_a, "out"_a.noconvert(), WithoutGil());
  module.def("rotate_in_place", rotate_in_place, "rows"_a.noconvert(), WithoutGil());
}

}  // namespace colibri::python
