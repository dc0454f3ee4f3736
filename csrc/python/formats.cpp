// Weight formats, and conversions of matrices in this process's memory.
#include "core/errors.h"
#include "core/lattice.h"
#include "cpu/instruction_sets.h"
#include "io/expand.h"
#include "python/bindings.h"

namespace colibri::python {
namespace {

using FloatRows = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using ConstFloatRows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void require_room(const MatrixLayout& layout, std::size_t bytes) {
  require(layout.end() <= static_cast<Index>(bytes), "matrix", layout.end(), " bytes, got ", bytes);
}

void require_stored(const ConstByteArray& stored, Index bytes) {
  require(static_cast<Index>(stored.size()) == bytes, "matrix", bytes, " stored bytes, got ",
          stored.size());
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

void widen_codes(const ConstByteArray& stored, int bits, const MatrixLayout& layout,
                 const ByteArray& out) {
  require_room(layout, out.size());
  require((bits == 2 || bits == 3) && info_of(layout.format).code == CodeType::kInt4, "widen",
          "codes of 2 or 3 bits, and a target with codes of 4");
  require_stored(stored, layout.rows * io::narrow_row_bytes(bits, layout.cols));
  io::widen_codes(stored.data(), bits, {out.data(), layout});
}

void repeat_block_scales(const ConstByteArray& stored, const MatrixLayout& layout,
                         const ByteArray& out) {
  require_room(layout, out.size());
  require(info_of(layout.format).has(FormatInfo::kBlockScales), "matrix",
          "a format with block scales");
  require_stored(stored, ceil_div(layout.rows, layout.group) * layout.scale_row_bytes());
  io::repeat_block_scales(stored.data(), {out.data(), layout});
}

void split_blocks(const ConstByteArray& stored, const MatrixLayout& layout, const ByteArray& out) {
  require_room(layout, out.size());
  io::require_split_blocks(layout);
  require_stored(stored, layout.rows * (layout.code_row_bytes() + layout.scale_row_bytes()));
  io::split_blocks(stored.data(), {out.data(), layout});
}

void rotate_in_place(const FloatRows& rows) {
  const std::vector<float> factors = lattice::rotation_factors(rows.shape(1));
  const cpu::Kernels& kernels = cpu::best_kernels();
  for (std::size_t row = 0; row < rows.shape(0); ++row) {
    float* values = rows.data() + row * factors.size();
    kernels.rotate(values, factors, values);
  }
}

void bind_table(nb::module_& module) {
  nb::enum_<Format> formats(module, "Format", nb::is_arithmetic());
  for (const FormatInfo& info : kFormats) {
    formats.value(info.name, info.format);
  }

  using Info = const FormatInfo&;
  nb::class_<FormatInfo>(module, "FormatInfo")
      .def_ro("column_step", &FormatInfo::column_step)
      .def_prop_ro("scale_dtype", [](Info info) { return storage_of(info.scale).dtype; })
      .def_prop_ro("is_float", [](Info info) { return is_float(info.format); })
      .def_prop_ro("is_in_blocks", [](Info info) { return is_in_blocks(info.format); })
      .def_prop_ro("has_biases", [](Info info) { return has_biases(info.format); })
      .def_prop_ro("is_tuned_on_gpu", [](Info info) { return info.has(FormatInfo::kTunedOnGpu); })
      .def_prop_ro("is_rotated", [](Info info) { return is_rotated(info.format); })
      .def_prop_ro("has_block_scales",
                   [](Info info) { return info.has(FormatInfo::kBlockScales); });
  module.def("format_info", info_of, "format"_a);
}

}  // namespace

void bind_formats(nb::module_& module) {
  bind_table(module);

  nb::class_<MatrixLayout>(module, "MatrixLayout")
      .def_static("packed", &MatrixLayout::packed, "format"_a, "rows"_a, "cols"_a, "group"_a = 0)
      .def("placed", &MatrixLayout::placed, "codes"_a, "scales"_a)
      .def("strided", &MatrixLayout::strided, "code_stride"_a, "scale_stride"_a)
      .def("row_range", &MatrixLayout::row_range, "first"_a, "count"_a)
      .def_ro("format", &MatrixLayout::format)
      .def_ro("rows", &MatrixLayout::rows)
      .def_ro("cols", &MatrixLayout::cols)
      .def_ro("group", &MatrixLayout::group)
      .def_ro("codes", &MatrixLayout::codes)
      .def_ro("scales", &MatrixLayout::scales)
      .def_ro("code_stride", &MatrixLayout::code_stride)
      .def_ro("scale_stride", &MatrixLayout::scale_stride)
      .def_ro("bias_distance", &MatrixLayout::bias_distance)
      .def_prop_ro("code_row_bytes", &MatrixLayout::code_row_bytes)
      .def_prop_ro("scale_row_bytes", &MatrixLayout::scale_row_bytes)
      .def_prop_ro("end", &MatrixLayout::end);

  module.def("encode", encode, "values"_a, "layout"_a, "out"_a.noconvert(), WithoutGil());
  module.def("decode", decode, "bytes"_a, "layout"_a, "out"_a.noconvert(), WithoutGil());
  module.def("narrow_row_bytes", io::narrow_row_bytes, "bits"_a, "cols"_a);
  module.def("widen_codes", widen_codes, "stored"_a, "bits"_a, "layout"_a, "out"_a.noconvert(),
             WithoutGil());
  module.def("repeat_block_scales", repeat_block_scales, "stored"_a, "layout"_a,
             "out"_a.noconvert(), WithoutGil());
  module.def("split_blocks", split_blocks, "stored"_a, "layout"_a, "out"_a.noconvert(),
             WithoutGil());
  module.def("rotate_in_place", rotate_in_place, "rows"_a.noconvert(), WithoutGil());
}

}  // namespace colibri::python
