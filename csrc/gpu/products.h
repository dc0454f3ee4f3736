// The launches of the product kernels, for plain matrices and for routed experts.
#pragma once

#include "gpu/encoder.h"

namespace colibri::gpu {

// With more rows than this, it pays to share each weight among a tile of inputs.
inline constexpr Index kFewRows = 3;

// Which matrix each input meets.
struct Selection {
  Binding weights;  // the matrix's buffer, or a table of experts
  Index heads = 1;
  std::optional<Binding> ids = {};  // each input's expert
  std::vector<std::shared_ptr<Buffer>> storage = {};
  Index tiles = 0;  // of inputs that meet one matrix; 0 if inputs go one by one
  std::optional<Binding> gathered = {};  // the routed inputs of each tile
};

// Rows of x, made ready for weights like `layout`. Only the latest one is valid.
class ProductInput {
 public:
  ProductInput(const Tensor& x, const MatrixLayout& layout, const Selection& selection,
               Encoder& encoder);

  // Row i of `out` comes from row i / (out.rows / x.rows) of x.
  void multiply(const MatrixLayout& layout, const Tensor& out) const;

 private:
  const Selection& selection_;
  Encoder& encoder_;
  Tensor x_;
  std::optional<Tensor> half_scales_;  // set if x_ holds halves
};

}  // namespace colibri::gpu
