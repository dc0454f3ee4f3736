// The launches of the router and of the routed experts.
#include <algorithm>
#include <utility>

#include "gpu/products.h"

namespace colibri::gpu {
namespace {

// Bounds the memory for the experts' hidden rows. It holds 2,048 tokens of Kimi K3.
constexpr Index kMostHiddenBytes = 384 << 20;

// Rows [first, first + rows) of the operation.
class ExpertProducts {
 public:
  ExpertProducts(const MoeBlockBegin& op, Index first, Index rows, Encoder& encoder)
      : op_(op),
        encoder_(encoder),
        x_(op.x.row_range(first, rows)),
        slots_(rows * op.ids.cols),
        outputs_(op.outputs.row_range(first * op.ids.cols, slots_)),
        selection_{.weights = binding(op.table),
                   .ids = binding(op.ids.row_range(first, rows)),
                   .storage = op.storage} {}

  static bool gates_at_once(const MoeBlockBegin& op, const Encoder& encoder) {
    const auto& [gate, up, down] = op.layout;
    return ProductInput::can_gate(choose_kernel(op.x, op.x.rows, gate, encoder), gate, up);
  }

  void encode() {
    const auto& [gate, up, down] = op_.layout;
    const bool at_once = gates_at_once(op_, encoder_);
    const Tensor both =
        encoder_.scratch(Encoder::Role::kGeneral, at_once ? slots_ : 2 * slots_, gate.rows);
    const Tensor hidden = both.row_range(0, slots_);
    if (at_once) {
      input(x_, gate).multiply_and_gate(gate, up, op_.activation, hidden);
    } else {
      const Tensor ups = both.row_range(slots_, slots_);
      input(x_, gate).multiply(gate, hidden);
      input(x_, up).multiply(up, ups);
      // The rows of absent experts hold leftovers, which the last product does not read.
      gpu::encode(Gate{hidden, ups, op_.activation, hidden}, encoder_);
    }
    input(hidden, down).multiply(down, outputs_);
  }

 private:
  ProductInput input(const Tensor& x, const MatrixLayout& layout) {
    const ProductKernel kernel = choose_kernel(x, op_.x.rows, layout, encoder_);
    gather(tile_inputs(kernel));
    return {x, layout, kernel, selection_, encoder_};
  }

  void gather(Index tile) {
    if (tile == 1 || std::exchange(gathered_tile_, tile) == tile) {
      return;
    }
    const Index experts = op_.table.cols / 2;
    selection_.tiles = slots_ / tile + experts;
    selection_.gathered =
        binding(encoder_.scratch(Encoder::Role::kGathered, selection_.tiles, tile));
    encoder_.launch("cb_moe_gather", {experts, cb_lanes},
                    CbGatherArguments{narrow(slots_), narrow(tile)},
                    {*selection_.ids, *selection_.gathered});
  }

  const MoeBlockBegin& op_;
  Encoder& encoder_;
  Tensor x_;
  Index slots_;
  Tensor outputs_;
  Selection selection_;
  Index gathered_tile_ = 0;
};

}  // namespace

void encode(const Route& op, Encoder& encoder) {
  const bool sigmoid = op.scoring == Route::Scoring::kSigmoid;
  const CbRouteArguments arguments{.experts = narrow(op.logits.cols),
                                   .top_k = narrow(op.ids.cols),
                                   .logits_stride = narrow(op.logits.stride),
                                   .sigmoid = sigmoid,
                                   .has_bias = op.bias.has_value(),
                                   .normalize = op.normalize,
                                   .scale = op.scale};
  const Tensor keys = encoder.scratch(Encoder::Role::kGeneral, op.logits.rows, op.logits.cols);
  encoder.launch("cb_route", {op.logits.rows, cb_lanes}, arguments,
                 {binding(op.logits), binding(op.bias.value_or(op.logits)), binding(keys),
                  binding(op.ids), binding(op.weights)});
}

void encode(const MoeBlockBegin& op, Encoder& encoder) {
  const Index planes = ExpertProducts::gates_at_once(op, encoder) ? 1 : 2;
  const Index row_bytes = op.ids.cols * planes * op.layout.gate.rows * 4;
  const Index step = std::max<Index>(1, kMostHiddenBytes / row_bytes);
  for (Index first = 0; first < op.x.rows; first += step) {
    ExpertProducts(op, first, std::min(step, op.x.rows - first), encoder).encode();
  }
}

void encode(const MoeBlockEnd& op, Encoder& encoder) {
  const CbMoeEndArguments arguments{rows_arguments(op.outputs, op.outputs, op.out, 0),
                                    narrow(op.weights.cols)};
  encoder.launch("cb_moe_sum", Grid::cells(op.out), arguments,
                 {binding(op.outputs), binding(op.weights), binding(op.out)});
}

}  // namespace colibri::gpu
