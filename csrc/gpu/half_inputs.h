// Lets the operation that makes a few rows also write the halves that their products will need.
#pragma once

#include <span>

#include "core/operations.h"

namespace colibri::gpu {

// With more rows than this, it pays to share each weight among a tile of inputs.
inline constexpr Index kFewRows = 3;

// Whether every row can be read in float4s.
inline bool rows_are_aligned(const Tensor& tensor) {
  return tensor.offset % 16 == 0 && (tensor.rows == 1 || tensor.stride % 4 == 0);
}

// Any other format is decoded a weight at a time, by the canonical kernels.
inline bool is_tuned(const MatrixLayout& weights) {
  return info_of(weights.format).has(FormatInfo::kTunedOnGpu);
}

// Rows rounded to halves, in the order that suits weights with 8-bit codes, or the others.
struct HalfInput {
  bool suits(const Tensor& x, const MatrixLayout& weights) const;

  Tensor source;
  bool byte_codes;
  Tensor halves;
  Tensor scales;
};

bool has_byte_codes(const MatrixLayout& weights);

// Whether cb_half_product takes these.
bool suits_half_product(const Tensor& x, const MatrixLayout& weights);

// The weights of the first such product of `x` that comes soon, or null.
const MatrixLayout* next_half_product(const Tensor& x, std::span<const Operation> upcoming);

bool may_overwrite(const Operation& operation, const Tensor& tensor);

}  // namespace colibri::gpu
