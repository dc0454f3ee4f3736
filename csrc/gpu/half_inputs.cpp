#include "gpu/half_inputs.h"

#include <algorithm>

namespace colibri::gpu {
namespace {

constexpr std::size_t kLookahead = 4;  // a router and its product may come first

bool same_window(const Tensor& a, const Tensor& b) {
  return a.buffer == b.buffer && a.offset == b.offset && a.rows == b.rows && a.cols == b.cols &&
         a.stride == b.stride;
}

}  // namespace

bool HalfInput::suits(const Tensor& x, const MatrixLayout& weights) const {
  return same_window(source, x) && byte_codes == has_byte_codes(weights);
}

bool has_byte_codes(const MatrixLayout& weights) {
  return weights.code_row_bytes() == weights.cols;
}

bool suits_half_product(const Tensor& x, const MatrixLayout& weights) {
  return is_tuned(weights) && weights.group != 0 && weights.group % kScaleGroup == 0 &&
         weights.cols % kScaleGroup == 0 && rows_are_aligned(x);
}

const MatrixLayout* next_half_product(const Tensor& x, std::span<const Operation> upcoming) {
  if (x.rows > kFewRows) {
    return nullptr;
  }
  for (const Operation& operation : upcoming.first(std::min(upcoming.size(), kLookahead))) {
    const auto* product = std::get_if<Matmul>(&operation);
    if (product && same_window(product->x, x) && suits_half_product(x, product->weights.layout)) {
      return &product->weights.layout;
    }
  }
  return nullptr;
}

bool may_overwrite(const Operation& operation, const Tensor& tensor) {
  const auto writes = [&]<typename Op>(const Op& op) {
    if constexpr (requires { op.out; }) {
      return op.out.buffer == tensor.buffer;
    } else if constexpr (std::is_same_v<Op, Route>) {
      return op.ids.buffer == tensor.buffer || op.weights.buffer == tensor.buffer;
    } else if constexpr (std::is_same_v<Op, MoeBlockBegin>) {
      return op.outputs.buffer == tensor.buffer;
    } else if constexpr (std::is_same_v<Op, KvWrite>) {
      return op.overflow.buffer == tensor.buffer ||
             std::ranges::count(op.pages.storage, tensor.buffer) > 0;
    } else {
      return true;  // which costs only a launch, to round the tensor again
    }
  };
  return std::visit(writes, operation);
}

}  // namespace colibri::gpu
