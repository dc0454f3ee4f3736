#include "gpu/half_inputs.h"

#include <algorithm>

#include "gpu/product_choice.h"

namespace colibri::gpu {
namespace {

constexpr std::size_t kLookahead = 5;  // a router, with its product and bias, may come first
constexpr Index kMostRows = 256;       // with more, a launch costs too little to keep a buffer for

}  // namespace

uint form_wanted_soon(const Tensor& x, const Encoder& encoder) {
  for (std::size_t place = 0; place < kLookahead && x.rows <= kMostRows; ++place) {
    uint form = cb_no_halves;
    if (const auto* op = encoder.next<Matmul>(place); op && same_window(op->x, x)) {
      const MatrixLayout& layout = op->weights.layout;
      form = shared_form(choose_kernel(x, layout, load_of(*op), encoder), layout);
    }
    // A streamed block keeps its halves for the later lots, so it makes its own.
    if (const auto* op = encoder.next<MoeBlockBegin>(place);
        op && same_window(op->x, x) && op->lot == MoeBlockBegin::Lot::kOnly) {
      const MatrixLayout& layout = op->layout.gate;
      form = shared_form(choose_kernel(x, layout, load_of(*op, x.rows), encoder), layout);
    }
    if (form != cb_no_halves) {
      return form;
    }
  }
  return cb_no_halves;
}

bool may_overwrite(const Operation& operation, const Tensor& tensor) {
  const auto writes = [&]<typename Op>(const Op& op) {
    if constexpr (requires { op.out; }) {
      return op.out.buffer == tensor.buffer;
    } else if constexpr (std::is_same_v<Op, Route>) {
      return op.ids.buffer == tensor.buffer || op.weights.buffer == tensor.buffer ||
             (op.shared_weights && op.shared_weights->buffer == tensor.buffer);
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
