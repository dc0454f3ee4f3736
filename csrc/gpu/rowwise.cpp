// The launches of metal/rowwise.metal and attn_res.metal.
#include "gpu/encoder.h"
#include "gpu/fusion.h"

namespace colibri::gpu {

void encode(const Embed& op, Encoder& encoder) {
  const CbEmbedArguments arguments{matrix_arguments(op.table.layout),
                                   rows_arguments(op.ids, op.ids, op.out, 0),
                                   is_in_blocks(op.table.layout.format), 0};
  encoder.launch("cb_embed", Grid::cells(op.out), arguments,
                 {{op.table.buffer, 0}, binding(op.ids), binding(op.out), encoder.codebook()});
}

void encode(const Copy& op, Encoder& encoder) {
  encoder.launch("cb_copy", Grid::cells(op.out), rows_arguments(op.x, op.x, op.out, 0),
                 {binding(op.x), binding(op.out)});
}

void encode(const Scale& op, Encoder& encoder) {
  encoder.launch("cb_scale", Grid::cells(op.out), rows_arguments(op.x, op.x, op.out, op.factor),
                 {binding(op.x), binding(op.out)});
}

void encode(const Add& op, Encoder& encoder) {
  if (fuse_with_norm(op, encoder)) {
    return;
  }
  encoder.launch("cb_add", Grid::cells(op.out), rows_arguments(op.x, op.y, op.out, op.factor),
                 {binding(op.x), binding(op.y), binding(op.out)});
}

void encode(const Clamp& op, Encoder& encoder) {
  encoder.launch(op.soft ? "cb_soft_clamp_rows" : "cb_clamp_rows", Grid::cells(op.out),
                 rows_arguments(op.x, op.x, op.out, op.limit), {binding(op.x), binding(op.out)});
}

void encode(const PositionScale& op, Encoder& encoder) {
  const CbPositionScaleArguments arguments{rows_arguments(op.x, op.x, op.out, op.slope),
                                           spans_arguments(op.spans, op.x.rows), op.floor};
  encoder.launch("cb_position_scale", Grid::cells(op.out), arguments,
                 {binding(op.x), binding(op.spans.starts), binding(op.out)});
}

void encode(const Gate& op, Encoder& encoder) {
  const CbRowsArguments rows = rows_arguments(op.gate, op.up, op.out, 0);
  const CbActivation activation = activation_arguments(op.activation);
  const bool apart = op.out.buffer != op.gate.buffer && op.out.buffer != op.up.buffer;
  const bool has_columns = op.gate.cols == op.up.cols;
  if (apart && has_columns && rows_are_aligned(op.gate) && rows_are_aligned(op.up)) {
    if (const HalfInput wanted = encoder.wanted_halves(op.out); wanted.form != cb_no_halves) {
      encoder.launch("cb_gate_and_halve", Grid::cells(op.out.rows, op.out.cols / 8),
                     CbHalveArguments{rows, activation, wanted.form, 0},
                     {binding(op.gate), binding(op.up), binding(op.out), binding(wanted.halves),
                      binding(wanted.scales)});
      return;
    }
  }
  encoder.launch("cb_gate", Grid::cells(op.out), CbGateArguments{rows, activation, has_columns},
                 {binding(op.gate), binding(op.up), binding(op.out)});
}

void encode(const RmsNorm& op, Encoder& encoder) {
  if (fuse_with_rope(op, encoder) || fuse_with_norm(op, encoder)) {
    return;
  }
  encoder.launch("cb_rms_norm", {op.x.rows, cb_row_threads},
                 rows_arguments(op.x, op.x, op.out, op.epsilon),
                 {binding(op.x), binding(op.weight), binding(op.out)});
}

void encode(const LayerNorm& op, Encoder& encoder) {
  encoder.launch("cb_layer_norm", {op.x.rows, cb_row_threads},
                 rows_arguments(op.x, op.x, op.out, op.epsilon),
                 {binding(op.x), binding(op.weight), binding(op.bias), binding(op.out)});
}

void encode(const Rope& op, Encoder& encoder) {
  if (fuse_with_rope(op, encoder)) {
    return;
  }
  const CbRopeArguments arguments{
      .rows = rows_arguments(op.x, op.x, op.out, 0),
      .spans = spans_arguments(op.spans, op.x.rows / op.rows_per_position),
      .head_dim = narrow(op.frequencies.cols),
      .rows_per_position = narrow(op.rows_per_position),
      .interleaved = op.interleaved};
  encoder.launch(
      "cb_rope", Grid::cells(op.x.rows, op.x.cols / 2), arguments,
      {binding(op.x), binding(op.frequencies), binding(op.spans.starts), binding(op.out)});
}

void encode(const AttnResMix& op, Encoder& encoder) {
  const Index blocks = op.blocks.cols / op.running.cols;
  const CbAttnResArguments arguments{rows_arguments(op.blocks, op.running, op.out, op.epsilon),
                                     narrow(blocks)};
  const Tensor scores = encoder.scratch(Encoder::Role::kGeneral, op.out.rows, blocks + 1);
  encoder.launch("cb_attn_res_scores", {scores.rows * scores.cols, cb_row_threads}, arguments,
                 {binding(op.blocks), binding(op.running), binding(op.scorer), binding(scores)});
  encoder.launch("cb_attn_res_blend", {Grid::cells(op.out).groups, cb_row_threads}, arguments,
                 {binding(op.blocks), binding(op.running), binding(scores), binding(op.out)});
}

}  // namespace colibri::gpu
