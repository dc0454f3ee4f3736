// Matrix products: how they are shared out among threads, and the kernels that compute them.
#pragma once

#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {

// outputs[i] = weights * inputs[i]. Rows are given one by one, so gathering them costs no copy.
struct Product {
  MatrixView weights;
  std::span<float* const> inputs;
  std::span<float* const> outputs;
};

// Computes them all behind two barriers.
void multiply(std::span<const Product> products, Workspace& workspace);

// One thread's part of a product: weight rows [first, end) for every input.
struct ProductTask {
  const std::uint8_t* input(Index row) const { return inputs + row * input_stride; }

  const MatrixView& weights;
  Index first;
  Index end;
  const std::uint8_t* inputs;  // as the kernel prepared them
  Index input_stride;
  std::span<float* const> outputs;
  Scratch& scratch;
};

// A task has a multiple of this many weight rows, unless it is a matrix's last. No result depends
// on how rows are cut into tasks.
inline constexpr Index kTaskRowStep = 16;

struct ProductKernel {
  const char* name;
  Index (*input_bytes)(Index cols);
  // Rewrites one input as the kernel likes to read it, at an address aligned to 64 bytes.
  void (*prepare)(const float* x, const MatrixLayout& weights, std::uint8_t* prepared);
  void (*multiply)(const ProductTask& task);

  // For a kernel of few inputs: with more than this, it pays to rearrange the weights for a tile.
  Index most_inputs = 3;
  // For a kernel that gains from long tasks: the weight rows to give one, if there are enough.
  Index task_rows = 0;
  // For a kernel that interleaves its inputs, in place of `prepare`: rewrites `bundle` inputs, or
  // the last few, into the room of `bundle`.
  Index bundle = 1;
  void (*prepare_bundle)(std::span<float* const> inputs, const MatrixLayout& weights,
                         std::uint8_t* prepared) = nullptr;
};

// Any format, in the canonical order.
extern const ProductKernel kCanonicalProduct;
// The formats with `has_float_kernels`. The first takes a few inputs, straight from the stored
// weights, and the second many.
bool has_float_kernels(Format format);
extern const ProductKernel kFloatProduct;
extern const ProductKernel kTiledFloatProduct;
// Integer formats in groups of 32, times inputs rounded to int8 in groups of 32. The first suits a
// few inputs, the second many. With AMX the second rounds inputs and weights to bfloat16 instead.
extern const ProductKernel kIntegerProduct;
extern const ProductKernel kTiledIntegerProduct;
// The formats that are `is_in_blocks`, times inputs rounded in the same way.
extern const ProductKernel kBlockProduct;
extern const ProductKernel kTiledBlockProduct;

}  // namespace colibri::cpu::COLIBRI_ISA
