// The launches of the router and of the routed experts.
#include <algorithm>
#include <utility>

#include "gpu/fusion.h"
#include "gpu/products.h"

namespace colibri::gpu {
namespace {

using Lot = MoeBlockBegin::Lot;

// Bounds the memory for the experts' hidden rows. It holds 2,048 tokens of Kimi K3.
constexpr Index kMostHiddenBytes = 384 << 20;

// Goes through a block's rows, some at a time if their hidden rows would take too much memory.
class ExpertProducts {
 public:
  ExpertProducts(const MoeBlockBegin& op, Encoder& encoder)
      : op_(op), encoder_(encoder), x_(op.x), outputs_(op.outputs) {
    selection_.weights = binding(op.table);
    selection_.storage = op.storage;
  }

  void encode() {
    select(0, op_.x.rows);
    if (follows_the_lot()) {
      return encode_lot();
    }
    const Index bytes = 4 * planes() * op_.outputs.rows * op_.layout.gate.rows;
    const Index step = ceil_div(op_.x.rows, ceil_div(bytes, kMostHiddenBytes));
    for (Index first = 0; first < op_.x.rows; first += step) {
      select(first, std::min(step, op_.x.rows - first));
      encode_rows();
    }
  }

 private:
  enum Plane { kGate, kUp, kDown };  // in the order of an expert's biases

  const Selection& for_plane(Plane plane) {
    if (op_.biases) {
      const Index first = plane * op_.layout.gate.rows;
      selection_.biases = op_.biases->columns(first, op_.biases->cols - first);
    }
    return selection_;
  }

  void select(Index first, Index rows) {
    x_ = op_.x.row_range(first, rows);
    load_ = load_of(op_, rows);
    outputs_ = op_.outputs.row_range(first * op_.ids.cols, load_.inputs);
    selection_.ids = binding(op_.ids.row_range(first, rows));
    selection_.matrices = load_.matrices;
    selection_.tile_inputs = 0;
  }

  ProductKernel kernel_for(const Tensor& x, const MatrixLayout& layout) const {
    return choose_kernel(x, layout, load_, encoder_);
  }

  // Of hidden rows: one, if the gate, the up and the activation are one launch.
  Index planes() const {
    return can_gate(kernel_for(x_, op_.layout.gate), op_.layout.gate, op_.layout.up) ? 1 : 2;
  }

  bool follows_the_lot() const {
    if (op_.lot == Lot::kOnly || load_.inputs <= MoeBlockBegin::kLotSlots || planes() != 1) {
      return false;
    }
    const ProductKernel kernel = kernel_for(x_, op_.layout.gate);
    return tile_inputs(kernel, encoder_) > 1 && kernel == kernel_for(x_, op_.layout.down);
  }

  // The grids and the hidden rows have room for the tiles of one lot, and no more.
  void encode_lot() {
    const auto& [gate, up, down] = op_.layout;
    const ProductInput input = input_for(gate);
    const Index tile = selection_.tile_inputs;
    const Index tiles =
        std::max(x_.rows, MoeBlockBegin::kLotSlots) / tile + MoeBlockBegin::kLotExperts;
    const Binding listed = binding(kept(tiles, tile));
    encoder_.launch("cb_moe_list", {tiles, cb_lanes}, gather_arguments(),
                    {*selection_.ids, *selection_.gathered, selection_.weights, listed});
    selection_.tiles = tiles;
    selection_.gathered = listed;
    selection_.matrices = MoeBlockBegin::kLotExperts;

    const Tensor hidden = encoder_.scratch(Encoder::Role::kGeneral, tiles * tile, gate.rows);
    selection_.writes_by_place = true;
    multiply_and_gate(input, op_.layout, op_.activation, for_plane(kGate), hidden, encoder_);
    std::swap(selection_.writes_by_place, selection_.reads_by_place);
    const ProductInput halves = prepare_input(hidden, down, input.kernel, encoder_, listed);
    multiply(halves, down, for_plane(kDown), outputs_, encoder_);
  }

  void encode_rows() {
    const auto& [gate, up, down] = op_.layout;
    const Index slots = load_.inputs;
    const Tensor both = encoder_.scratch(Encoder::Role::kGeneral, planes() * slots, gate.rows);
    const Tensor hidden = both.row_range(0, slots);
    if (planes() == 1) {
      multiply_and_gate(input_for(gate), op_.layout, op_.activation, for_plane(kGate), hidden,
                        encoder_);
    } else {
      const Tensor ups = both.row_range(slots, slots);
      multiply(input_for(gate), gate, for_plane(kGate), hidden, encoder_);
      multiply(input_for(up), up, for_plane(kUp), ups, encoder_);
      // The rows of absent experts hold leftovers, which the last product does not read.
      gpu::encode(Gate{hidden, ups, op_.activation, hidden}, encoder_);
    }
    const ProductKernel kernel = kernel_for(hidden, down);
    gather(kernel);
    selection_.inputs_per_row = 1;
    multiply(prepare_input(hidden, down, kernel, encoder_), down, for_plane(kDown), outputs_,
             encoder_);
  }

  // Every lot asks for the same memory in the same order, and so finds what the first left there.
  Tensor kept(Index rows, Index cols) { return encoder_.block_scratch(kept_++, rows, cols); }

  ProductInput input_for(const MatrixLayout& layout) {
    const ProductKernel kernel = kernel_for(x_, layout);
    gather(kernel);
    selection_.inputs_per_row = op_.ids.cols;
    if (op_.lot == Lot::kOnly || !takes_halves(kernel) || is_rotated(layout.format)) {
      return prepare_input(x_, layout, kernel, encoder_);
    }
    const ProductInput input = ProductInput::for_halves(
        x_, kernel, [&](Index rows, Index cols) { return kept(rows, cols); });
    if (op_.lot == Lot::kFirst) {
      input.fill(x_, encoder_);
    }
    return input;
  }

  CbGatherArguments gather_arguments() const {
    return {narrow(load_.inputs), narrow(selection_.tile_inputs), narrow(selection_.tiles)};
  }

  void gather(ProductKernel kernel) {
    const Index tile = tile_inputs(kernel, encoder_);
    if (std::exchange(selection_.tile_inputs, tile) == tile || tile == 1) {
      return;
    }
    const Index slots = load_.inputs;
    const Index experts = op_.table.cols / 2;
    const bool few = slots < slots / tile + experts;
    selection_.tiles = few ? slots : slots / tile + experts;
    selection_.gathered = binding(kept(selection_.tiles, tile));
    if (op_.lot != Lot::kLater) {
      encoder_.launch(few ? "cb_moe_gather_few" : "cb_moe_gather",
                      {few ? slots : experts, cb_lanes}, gather_arguments(),
                      {*selection_.ids, *selection_.gathered});
    }
  }

  const MoeBlockBegin& op_;
  Encoder& encoder_;
  Index kept_ = 0;
  // Of the present rows:
  Tensor x_;
  Tensor outputs_;
  ProductLoad load_{};
  Selection selection_;
};

}  // namespace

void encode(const Route& op, Encoder& encoder) {
  const bool sigmoid = op.scoring == Route::Scoring::kSigmoid;
  const CbRouteArguments arguments{.experts = narrow(op.experts()),
                                   .top_k = narrow(op.ids.cols),
                                   .logits_stride = narrow(op.logits.stride),
                                   .sigmoid = sigmoid,
                                   .has_bias = op.bias.has_value(),
                                   .normalize = op.normalize,
                                   .shared = narrow(op.shared()),
                                   .has_scales = op.expert_scales.has_value(),
                                   .scale = op.scale};
  encoder.launch("cb_route", {op.logits.rows, cb_row_threads}, arguments,
                 {binding(op.logits), binding(op.bias.value_or(op.logits)), binding(op.ids),
                  binding(op.weights), binding(op.shared_weights.value_or(op.weights)),
                  binding(op.expert_scales.value_or(op.logits))});
}

void encode(const MoeBlockBegin& op, Encoder& encoder) {
  ExpertProducts(op, encoder).encode();
}

void encode(const MoeBlockEnd& op, Encoder& encoder) {
  if (fuse_with_norm(op, encoder)) {
    return;
  }
  const CbMoeEndArguments arguments{rows_arguments(op.outputs, op.outputs, op.out, 0),
                                    narrow(op.weights.cols)};
  encoder.launch("cb_moe_sum", Grid::cells(op.out), arguments,
                 {binding(op.outputs), binding(op.weights), binding(op.out)});
}

}  // namespace colibri::gpu
