// Integer products in plain C++, for processors that have no kernels of their own.
#include "cpu/kernels/codes.h"
#include "cpu/kernels/products.h"

namespace colibri::cpu::portable {
namespace {

struct Group {
  std::int8_t codes[kScaleGroup];
  float scale;
};

Index input_bytes(Index cols) {
  return cols / kScaleGroup * sizeof(Group);
}

void prepare(const float* x, const MatrixLayout& weights, std::uint8_t* prepared) {
  auto* group = reinterpret_cast<Group*>(prepared);
  for (Index start = 0; start < weights.cols; start += kScaleGroup, ++group) {
    uint largest = 0;  // as a bit pattern, so that a NaN wins and reaches the result
    for (Index i = 0; i < kScaleGroup; ++i) {
      largest = std::max(largest, as_type<uint>(x[start + i]) & 0x7FFFFFFF);
    }
    group->scale = as_type<float>(largest) / 127;
    const bool usable = std::isnormal(group->scale);
    for (Index i = 0; i < kScaleGroup; ++i) {
      const float code = usable ? std::nearbyint(x[start + i] / group->scale) : 0.0f;
      group->codes[i] = static_cast<std::int8_t>(code);
    }
  }
}

// Each weight row is unpacked once, for all the inputs.
template <Format kFormat>
void multiply_rows(const ProductTask& task) {
  const MatrixLayout& layout = task.weights.layout;
  const Index groups = layout.cols / kScaleGroup;
  Group* weights = task.scratch.get<Group>(groups);
  for (Index row = task.first; row < task.end; ++row) {
    const std::uint8_t* codes = task.weights.codes(row);
    for (Index group = 0; group < groups; ++group) {
      const Index start = group * kScaleGroup;
      weights[group].scale = scale_at<kFormat>(task.weights.scales(row), group_of(layout, start));
      for (Index i = 0; i < kScaleGroup; ++i) {
        weights[group].codes[i] = static_cast<std::int8_t>(code_at<kFormat>(codes, start + i));
      }
    }
    for (Index input = 0; input < std::ssize(task.outputs); ++input) {
      const auto* x = reinterpret_cast<const Group*>(task.input(input));
      float sum = 0;
      for (Index group = 0; group < groups; ++group) {
        int dot = 0;
        for (Index i = 0; i < kScaleGroup; ++i) {
          dot += weights[group].codes[i] * x[group].codes[i];
        }
        sum += static_cast<float>(dot) * (weights[group].scale * x[group].scale);
      }
      task.outputs[input][row] = sum * code_unit(kFormat);
    }
  }
}

void multiply(const ProductTask& task) {
  with_integer_format(task.weights.layout.format,
                      [&]<Format kFormat>() { multiply_rows<kFormat>(task); });
}

}  // namespace

constinit const ProductKernel kIntegerProduct{"integer_products", input_bytes, prepare, multiply};
constinit const ProductKernel kTiledIntegerProduct{"tiled_integer_products", input_bytes, prepare,
                                                   multiply};

}  // namespace colibri::cpu::portable
