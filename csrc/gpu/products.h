// The launches of the product kernels, for plain matrices and for routed experts.
#pragma once

#include "gpu/encoder.h"

namespace colibri::gpu {

enum class ProductKernel {
  kCanonical,       // for a few inputs
  kCanonicalTiles,  // for many
  kHalves,          // fast, for a few
  kMatrixUnits,     // fast, for many
};

// `rows` is how many rows of x may meet one matrix.
ProductKernel choose_kernel(const Tensor& x, Index rows, const MatrixLayout& layout,
                            const Encoder& encoder);

// How many inputs that meet one matrix the kernel takes at once.
Index tile_inputs(ProductKernel kernel);

// Which matrix each input meets.
struct Selection {
  Binding weights;  // the matrix's buffer, or a table of experts
  Index heads = 1;
  std::optional<Binding> ids = {};  // each input's expert
  std::vector<std::shared_ptr<Buffer>> storage = {};
  Index tiles = 0;                       // of inputs, over all matrices
  std::optional<Binding> gathered = {};  // the routed inputs of each tile
};

// Rows of x, made ready for weights like `layout`. Only the latest one is valid.
class ProductInput {
 public:
  ProductInput(const Tensor& x, const MatrixLayout& layout, ProductKernel kernel,
               const Selection& selection, Encoder& encoder);

  // Row i of `out` comes from row i / (out.rows / x.rows) of x.
  void multiply(const MatrixLayout& layout, const Tensor& out) const;

  // The activation of two products, in one launch.
  static bool can_gate(ProductKernel kernel, const MatrixLayout& gate, const MatrixLayout& up);
  void multiply_and_gate(const MatrixLayout& gate, const MatrixLayout& up,
                         const Activation& activation, const Tensor& out) const;

 private:
  void halve_groups(const MatrixLayout& layout);
  void halve_rows(const MatrixLayout& layout);
  CbProductArguments arguments(const MatrixLayout& layout, const Tensor& out) const;
  void launch(const CbProductArguments& arguments, const Tensor& out) const;

  ProductKernel kernel_;
  const Selection& selection_;
  Encoder& encoder_;
  Tensor x_;
  std::optional<Tensor> half_scales_;  // set if x_ holds halves
};

}  // namespace colibri::gpu
