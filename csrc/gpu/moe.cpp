// The launches of the router and of the routed experts.
#include <algorithm>

#include "gpu/products.h"

namespace colibri::gpu {
namespace {

// Bounds the memory for the experts' hidden rows. It holds 1,024 tokens of Kimi K3.
constexpr Index kMostHiddenBytes = 384 << 20;

Tensor row_range(const Tensor& tensor, Index first, Index count) {
  return {tensor.buffer, tensor.offset + 4 * first * tensor.stride, count, tensor.cols,
          tensor.stride};
}

// Rows [first, first + rows) of the operation.
void encode_experts(const MoeBlockBegin& op, Index first, Index rows, Encoder& encoder) {
  const Index top_k = op.ids.cols;
  const Index slots = rows * top_k;
  Selection selection{.weights = binding(op.table),
                      .ids = binding(row_range(op.ids, first, rows)),
                      .storage = op.storage};
  if (op.x.rows > kFewRows) {
    const Index experts = op.table.cols / 2;
    selection.tiles = slots / cb_tile_inputs + experts;
    selection.gathered =
        binding(encoder.scratch(Encoder::Role::kGathered, selection.tiles, cb_tile_inputs));
    encoder.launch("cb_moe_gather", {experts, cb_lanes}, CbGatherArguments{narrow(slots)},
                   {*selection.ids, *selection.gathered});
  }

  const auto& [gate, up, down] = op.layout;
  const Tensor hidden = encoder.scratch(Encoder::Role::kGeneral, 2 * slots, gate.rows);
  const Tensor gates = row_range(hidden, 0, slots);
  const Tensor ups = row_range(hidden, slots, slots);
  const Tensor x = row_range(op.x, first, rows);
  const ProductInput input(x, gate, selection, encoder);
  input.multiply(gate, gates);
  if (up.format == gate.format && up.group == gate.group) {
    input.multiply(up, ups);
  } else {
    ProductInput(x, up, selection, encoder).multiply(up, ups);
  }
  // The rows of absent experts hold leftovers, which the last product does not read.
  encode(Gate{gates, ups, op.activation, gates}, encoder);
  ProductInput(gates, down, selection, encoder)
      .multiply(down, row_range(op.outputs, first * top_k, slots));
}

}  // namespace

void encode(const Route& op, Encoder& encoder) {
  const bool sigmoid = op.scoring == Route::Scoring::kSigmoid;
  const CbRouteArguments arguments{.experts = narrow(op.logits.cols),
                                   .top_k = narrow(op.ids.cols),
                                   .logits_stride = narrow(op.logits.stride),
                                   .sigmoid = sigmoid,
                                   .has_bias = op.bias.has_value(),
                                   .normalize = op.normalize || !sigmoid,
                                   .scale = op.scale};
  const Tensor keys = encoder.scratch(Encoder::Role::kGeneral, op.logits.rows, op.logits.cols);
  encoder.launch("cb_route", {op.logits.rows, cb_lanes}, arguments,
                 {binding(op.logits), binding(op.bias.value_or(op.logits)), binding(keys),
                  binding(op.ids), binding(op.weights)});
}

void encode(const MoeBlockBegin& op, Encoder& encoder) {
  const Index row_bytes = op.ids.cols * 2 * op.layout.gate.rows * 4;
  const Index step = std::max<Index>(1, kMostHiddenBytes / row_bytes);
  for (Index first = 0; first < op.x.rows; first += step) {
    encode_experts(op, first, std::min(step, op.x.rows - first), encoder);
  }
}

void encode(const MoeBlockEnd& op, Encoder& encoder) {
  const CbMoeEndArguments arguments{rows_arguments(op.outputs, op.outputs, op.out, 0),
                                    narrow(op.weights.cols)};
  encoder.launch("cb_moe_sum", Grid::cells(op.out), arguments,
                 {binding(op.outputs), binding(op.weights), binding(op.out)});
}

}  // namespace colibri::gpu
