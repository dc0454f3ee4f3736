// Weight formats, and where a matrix's bytes lie. docs/formats.md defines the encodings.
#pragma once

#include "core/numbers.h"

namespace colibri {

// Numbers below 16 are upstream's.
enum class Format {
  kF32 = 0,
  kInt8Row = 1,
  kInt4Grouped = 4,
  kLattice = 6,
  kMxfp4 = 7,
  kFp8 = 8,
  kBf16 = 16,
  kF16 = 17,
  kQ8 = 18,
  kQ4 = 19,
};

// Columns that share a scale in MXFP4, Q8 and Q4.
inline constexpr Index kScaleGroup = 32;
// The side of a square of FP8 weights that share a scale. In memory each row has its own copy.
inline constexpr Index kFp8Block = 128;

constexpr bool is_float(Format format) {
  return format == Format::kF32 || format == Format::kBf16 || format == Format::kF16;
}

// A row-major matrix as two planes, codes and scales, at offsets from some base address.
struct MatrixLayout {
  // Checks the sizes. `group` counts for kInt4Grouped alone. The scales follow the codes.
  static MatrixLayout packed(Format format, Index rows, Index cols, Index group);

  Index code_row_bytes() const;
  Index scale_row_bytes() const;
  Index end() const;  // the offset after the last byte of either plane

  MatrixLayout placed(Index codes_offset, Index scales_offset) const;
  MatrixLayout row_range(Index first, Index count) const;

  Format format = Format::kF32;
  Index rows = 0;
  Index cols = 0;
  Index group = 0;  // columns per scale; 0 without a scale plane
  Index codes = 0;
  Index scales = 0;
};

// A matrix in this process's memory.
template <typename Byte>
struct BasicMatrixView {
  BasicMatrixView(Byte* base, const MatrixLayout& layout)
      : layout(layout),
        code_stride(layout.code_row_bytes()),
        scale_stride(layout.scale_row_bytes()),
        base(base) {}

  Byte* codes(Index row) const { return base + layout.codes + row * code_stride; }
  Byte* scales(Index row) const { return base + layout.scales + row * scale_stride; }

  MatrixLayout layout;
  Index code_stride;
  Index scale_stride;
  Byte* base;
};

using MatrixView = BasicMatrixView<const std::uint8_t>;
using MutableMatrixView = BasicMatrixView<std::uint8_t>;

}  // namespace colibri
