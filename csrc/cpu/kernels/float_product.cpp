// Products of unquantized weights with a few inputs, at the speed of memory.
#include "cpu/kernels/products.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

constexpr int kChains = 4;  // independent sums, to hide the latency of an fma
constexpr Index kPrefetchBytes = 2048;

template <Floats (*kLoad)(const void*), Index kElementBytes>
void multiply_rows(const ProductTask& task) {
  const Index cols = task.weights.layout.cols;
  for (Index row = task.first; row < task.end; ++row) {
    const std::uint8_t* weights = task.weights.codes(row);
    for (Index input = 0; input < std::ssize(task.outputs); ++input) {
      const auto* x = reinterpret_cast<const float*>(task.input(input));
      Floats sums[kChains] = {};
      for (Index start = 0; start < cols; start += kChains * kWidth) {
        __builtin_prefetch(weights + start * kElementBytes + kPrefetchBytes);
        for (int chain = 0; chain < kChains; ++chain) {
          const Index i = start + chain * kWidth;
          sums[chain] = fma(kLoad(weights + i * kElementBytes), load(x + i), sums[chain]);
        }
      }
      task.outputs[input][row] = join_lanes(join_vectors<kChains>(sums));
    }
  }
}

void multiply(const ProductTask& task) {
  switch (task.weights.layout.format) {
    case Format::kBf16:
      return multiply_rows<load_bf16, 2>(task);
    case Format::kF16:
      return multiply_rows<load_f16, 2>(task);
    default:
      return multiply_rows<load<Floats>, 4>(task);
  }
}

Index input_bytes(Index cols) {
  return cols * sizeof(float);
}

void prepare(const float* x, const MatrixLayout& weights, std::uint8_t* prepared) {
  std::memcpy(prepared, x, input_bytes(weights.cols));
}

}  // namespace

constinit const ProductKernel kFloatProduct{"float_products", input_bytes, prepare, multiply};

}  // namespace colibri::cpu::COLIBRI_ISA
