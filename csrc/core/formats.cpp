#include "core/formats.h"

#include <algorithm>

#include "core/errors.h"

namespace colibri {
namespace {

// Far above any model's needs, and low enough that no product of sizes overflows.
constexpr Index kMaxSide = Index{1} << 28;
constexpr Index kMaxStride = Index{1} << 31;
constexpr Index kMaxOffset = Index{1} << 60;

Index group_for(const FormatInfo& info, Index cols, Index asked) {
  if (has_biases(info.format)) {
    require(asked == 32 || asked == 64 || asked == 128, "matrix",
            "a group size of 32, 64 or 128, got ", asked);
    return asked;
  }
  if (info.group == kAnyGroup) {
    require(asked > 0 && asked < kMaxSide && asked % 16 == 0, "matrix",
            "a group size that is a multiple of 16, got ", asked);
    return asked;
  }
  return info.group == kWholeRow ? cols : info.group;
}

// A gap must leave each row as well aligned as it would be without one.
void check_stride(const char* name, Index stride, Index row_bytes, Index alignment) {
  require(stride >= row_bytes && stride < kMaxStride && (stride - row_bytes) % alignment == 0,
          "matrix", "a stride of ", row_bytes, " bytes of ", name, " and a gap in multiples of ",
          alignment, ", below 2^31, got ", stride);
}

}  // namespace

MatrixLayout MatrixLayout::packed(Format format, Index rows, Index cols, Index group) {
  const FormatInfo& info = info_of(format);
  require(rows > 0 && rows < kMaxSide && cols > 0 && cols < kMaxSide, "matrix",
          "sides from 1 to 2^28, got ", rows, " by ", cols);
  require(cols % info.column_step == 0, "matrix", "columns in blocks of ", info.column_step,
          ", got ", cols);
  MatrixLayout layout{format, rows, cols, group_for(info, cols, group)};
  layout.code_stride = layout.code_row_bytes();
  layout.scale_stride = layout.scale_row_bytes();
  layout.bias_distance = has_biases(format) ? rows * layout.scale_stride : 0;
  return layout.placed(0, round_up(rows * layout.code_stride, 16));
}

Index MatrixLayout::code_row_bytes() const {
  return ceil_div(cols, info_of(format).block_cols) * info_of(format).block_bytes;
}

Index MatrixLayout::scale_row_bytes() const {
  return group == 0 ? 0 : ceil_div(cols, group) * storage_of(info_of(format).scale).bytes;
}

Index MatrixLayout::end() const {
  return std::max(codes + (rows - 1) * code_stride + code_row_bytes(),
                  scales + bias_distance + (rows - 1) * scale_stride + scale_row_bytes());
}

bool MatrixLayout::has_gaps() const {
  return code_stride != code_row_bytes() || scale_stride != scale_row_bytes();
}

MatrixLayout MatrixLayout::placed(Index codes_offset, Index scales_offset) const {
  require(std::min(codes_offset, scales_offset) >= 0 &&
              std::max(codes_offset, scales_offset) < kMaxOffset,
          "matrix", "offsets from 0 to 2^60, got ", codes_offset, " and ", scales_offset);
  MatrixLayout moved = *this;
  moved.codes = codes_offset;
  moved.scales = group == 0 ? codes_offset : scales_offset;
  return moved;
}

MatrixLayout MatrixLayout::strided(Index code_step, Index scale_step) const {
  MatrixLayout spread = *this;
  spread.code_stride = code_step;
  spread.scale_stride = group == 0 ? 0 : scale_step;
  check_stride("codes", spread.code_stride, code_row_bytes(), 16);
  if (group != 0) {
    check_stride("scales", scale_step, scale_row_bytes(), storage_of(info_of(format).scale).bytes);
  }
  return spread;
}

MatrixLayout MatrixLayout::row_range(Index first, Index count) const {
  require(first >= 0 && count > 0 && count <= rows - first, "matrix", "rows within ", rows,
          ", got ", count, " from ", first);
  MatrixLayout part = placed(codes + first * code_stride, scales + first * scale_stride);
  part.rows = count;
  return part;
}

}  // namespace colibri
