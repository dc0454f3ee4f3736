// Where a matrix's bytes lie.
#pragma once

#include "core/format_table.h"

namespace colibri {

// The columns that tuned kernels take with one scale. A format's group may be a multiple of it.
inline constexpr Index kScaleGroup = 32;

// Rows of codes and rows of scales, at offsets from some base address. Each has its own stride, so
// they may lie in two planes or take turns. A format whose blocks hold their scales has codes only.
// Biases have a third plane, which is laid out as that of the scales is.
struct MatrixLayout {
  // Checks the sizes. `group` counts only where the format leaves it open. The rows have no gaps,
  // the scales follow the codes, and the biases follow the scales.
  static MatrixLayout packed(Format format, Index rows, Index cols, Index group);

  Index code_row_bytes() const;
  Index scale_row_bytes() const;
  Index end() const;  // the offset after the last code, scale or bias
  bool has_gaps() const;

  MatrixLayout placed(Index codes_offset, Index scales_offset) const;
  MatrixLayout strided(Index code_step, Index scale_step) const;
  MatrixLayout row_range(Index first, Index count) const;

  Format format = Format::kF32;
  Index rows = 0;
  Index cols = 0;
  Index group = 0;  // columns per scale; 0 without rows of scales
  Index codes = 0;
  Index scales = 0;
  Index code_stride = 0;  // bytes from one row to the next
  Index scale_stride = 0;
  Index bias_distance = 0;  // bytes from a scale to its bias
};

// A matrix in this process's memory.
template <typename Byte>
struct BasicMatrixView {
  BasicMatrixView(Byte* base, const MatrixLayout& layout) : layout(layout), base(base) {}

  Byte* codes(Index row) const { return base + layout.codes + row * layout.code_stride; }
  Byte* scales(Index row) const { return base + layout.scales + row * layout.scale_stride; }

  MatrixLayout layout;
  Byte* base;
};

using MatrixView = BasicMatrixView<const std::uint8_t>;
using MutableMatrixView = BasicMatrixView<std::uint8_t>;

}  // namespace colibri
