// Which kernel takes a product.
#pragma once

#include "gpu/encoder.h"

namespace colibri::gpu {

enum class ProductKernel {
  kCanonical,       // for a few inputs
  kCanonicalTiles,  // for many
  kHalves,          // fast, for one
  kNarrow,          // fast, for a few
  kDouble,          // fast, for some more
  kMatrixUnits,     // fast, for many
};

// How many inputs meet how many matrices.
struct ProductLoad {
  Index inputs;    // in all
  Index most;      // that may meet one matrix
  Index matrices;  // the most that are met
  Index rows;      // of each
};

ProductLoad load_of(const Matmul& op);
ProductLoad load_of(const MoeBlockBegin& op, Index rows);  // of the gate, for so many rows of x

ProductKernel choose_kernel(const Tensor& x, const MatrixLayout& layout, const ProductLoad& load,
                            const Encoder& encoder);

// How many inputs that meet one matrix the kernel takes at once.
Index tile_inputs(ProductKernel kernel, const Encoder& encoder);

// The form of halves that the kernel takes, if an earlier operation could write them.
uint shared_form(ProductKernel kernel, const MatrixLayout& layout);

inline bool takes_halves(ProductKernel kernel) {
  return kernel != ProductKernel::kCanonical && kernel != ProductKernel::kCanonicalTiles;
}

inline bool is_tuned(const MatrixLayout& weights) {
  return info_of(weights.format).has(FormatInfo::kTunedOnGpu);
}

// Any other format is decoded a weight at a time, by the canonical kernels.
inline bool is_read_in_runs(const MatrixLayout& weights) {
  return is_tuned(weights) || is_in_blocks(weights.format);
}

inline Index bytes_of(const MatrixLayout& layout, Index rows) {
  const Index planes = has_biases(layout.format) ? 2 : 1;
  return rows * (layout.code_row_bytes() + planes * layout.scale_row_bytes());
}

}  // namespace colibri::gpu
