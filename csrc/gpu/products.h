// The launches of the product kernels, for plain matrices and for routed experts.
#pragma once

#include "gpu/product_choice.h"

namespace colibri::gpu {

// Which matrix each input meets.
struct Selection {
  Binding weights;  // the matrix's buffer, or a table of experts
  Index heads = 1;
  Index inputs_per_row = 1;         // of x
  std::optional<Binding> ids = {};  // each input's expert
  std::vector<std::shared_ptr<Buffer>> storage = {};
  Index matrices = 1;                    // the most that are met
  Index tiles = 0;                       // of inputs, over all matrices
  Index tile_inputs = 1;                 // the places in each
  std::optional<Binding> gathered = {};  // the routed inputs of each tile
  // The rows of the input or of the result are the tiles' places.
  bool reads_by_place = false;
  bool writes_by_place = false;
  std::optional<Tensor> biases = {};  // a row for each expert; those of `up` follow the gate's
};

// Rows of x as a kernel takes them.
struct ProductInput {
  // Memory for the halves of x, which `fill` has yet to write. `take(rows, cols)` gives a tensor.
  template <typename Take>
  static ProductInput for_halves(const Tensor& x, ProductKernel kernel, const Take& take) {
    const bool by_row = kernel == ProductKernel::kMatrixUnits;
    const Tensor halves = take(x.rows, round_up(x.cols, by_row ? cb_step_cols : 1) / 2);
    return {kernel, halves, take(x.rows, by_row ? 1 : x.cols / kScaleGroup)};
  }

  // If x has a row for each place of some gathered tiles, those of the empty ones are skipped.
  void fill(const Tensor& x, Encoder& encoder, std::optional<Binding> gathered = {}) const;

  ProductKernel kernel;
  Tensor values;
  std::optional<Tensor> scales = {};  // set if the values are halves
};

// For weights like `layout`. It is valid until the next one is prepared.
ProductInput prepare_input(const Tensor& x, const MatrixLayout& layout, ProductKernel kernel,
                           Encoder& encoder, std::optional<Binding> gathered = {});

void multiply(const ProductInput& input, const MatrixLayout& layout, const Selection& selection,
              const Tensor& out, Encoder& encoder);

// The activation of two products, in one launch.
bool can_gate(ProductKernel kernel, const MatrixLayout& gate, const MatrixLayout& up);
void multiply_and_gate(const ProductInput& input, const ExpertLayout& layout,
                       const Activation& activation, const Selection& selection, const Tensor& out,
                       Encoder& encoder);

}  // namespace colibri::gpu
