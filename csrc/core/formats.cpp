#include "core/formats.h"

#include <algorithm>

#include "core/errors.h"
#include "core/lattice.h"

namespace colibri {
namespace {

// Far above any model's needs, and low enough that no product of sizes overflows.
constexpr Index kMaxSide = Index{1} << 28;
constexpr Index kMaxOffset = Index{1} << 60;

Index scale_bytes(Format format) {
  switch (format) {
    case Format::kInt8Row:
    case Format::kInt4Grouped:
    case Format::kFp8:
      return 4;
    case Format::kQ8:
    case Format::kQ4:
      return 2;
    case Format::kMxfp4:
      return 1;
    default:
      return 0;
  }
}

}  // namespace

MatrixLayout MatrixLayout::packed(Format format, Index rows, Index cols, Index group) {
  require(rows > 0 && rows < kMaxSide && cols > 0 && cols < kMaxSide, "matrix",
          "sides from 1 to 2^28, got ", rows, " by ", cols);
  if (format == Format::kInt4Grouped) {
    require(group > 0 && group < kMaxSide && group % 16 == 0, "matrix",
            "a group size that is a multiple of 16, got ", group);
  } else if (format == Format::kInt8Row) {
    group = cols;
  } else if (format == Format::kFp8) {
    group = kFp8Block;
  } else {
    group = scale_bytes(format) > 0 ? kScaleGroup : 0;
  }
  if (format == Format::kLattice || format == Format::kQ8 || format == Format::kQ4) {
    const Index block = format == Format::kLattice ? lattice::kBlockCols : kScaleGroup;
    require(cols % block == 0, "matrix", "columns in blocks of ", block, ", got ", cols);
  }
  const MatrixLayout layout{format, rows, cols, group};
  return layout.placed(0, round_up(rows * layout.code_row_bytes(), 16));
}

Index MatrixLayout::code_row_bytes() const {
  switch (format) {
    case Format::kF32:
      return 4 * cols;
    case Format::kBf16:
    case Format::kF16:
      return 2 * cols;
    case Format::kInt8Row:
    case Format::kFp8:
    case Format::kQ8:
      return cols;
    case Format::kLattice:
      return cols / lattice::kBlockCols * lattice::kBlockBytes;
    default:
      return ceil_div(cols, 2);
  }
}

Index MatrixLayout::scale_row_bytes() const {
  return group == 0 ? 0 : ceil_div(cols, group) * scale_bytes(format);
}

Index MatrixLayout::end() const {
  return std::max(codes + rows * code_row_bytes(), scales + rows * scale_row_bytes());
}

MatrixLayout MatrixLayout::placed(Index codes_offset, Index scales_offset) const {
  require(std::min(codes_offset, scales_offset) >= 0 &&
              std::max(codes_offset, scales_offset) < kMaxOffset,
          "matrix", "offsets from 0 to 2^60, got ", codes_offset, " and ", scales_offset);
  return {format, rows, cols, group, codes_offset, group == 0 ? codes_offset : scales_offset};
}

MatrixLayout MatrixLayout::row_range(Index first, Index count) const {
  require(first >= 0 && count > 0 && count <= rows - first, "matrix", "rows within ", rows,
          ", got ", count, " from ", first);
  MatrixLayout part = placed(codes + first * code_row_bytes(), scales + first * scale_row_bytes());
  part.rows = count;
  return part;
}

}  // namespace colibri
