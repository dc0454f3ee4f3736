// The launches of metal/rowwise.metal and attn_res.metal.
#include "gpu/encoder.h"

namespace colibri::gpu {

void encode(const Embed& op, Encoder& encoder) {
  const CbEmbedArguments arguments{matrix_arguments(op.table.layout),
                                   rows_arguments(op.ids, op.ids, op.out, 0)};
  encoder.launch("cb_embed", Grid::cells(op.out), arguments,
                 {{op.table.buffer, 0}, binding(op.ids), binding(op.out)});
}

void encode(const Scale& op, Encoder& encoder) {
  encoder.launch("cb_scale", Grid::cells(op.out), rows_arguments(op.x, op.x, op.out, op.factor),
                 {binding(op.x), binding(op.out)});
}

void encode(const Add& op, Encoder& encoder) {
  encoder.launch("cb_add", Grid::cells(op.out), rows_arguments(op.x, op.y, op.out, op.factor),
                 {binding(op.x), binding(op.y), binding(op.out)});
}

void encode(const Gate& op, Encoder& encoder) {
  const CbGateArguments arguments{.rows = rows_arguments(op.gate, op.up, op.out, 0),
                                  .kind = static_cast<uint>(op.activation.kind),
                                  .gate_cap = op.activation.gate_cap,
                                  .up_cap = op.activation.up_cap};
  encoder.launch("cb_gate", Grid::cells(op.out), arguments,
                 {binding(op.gate), binding(op.up), binding(op.out)});
}

void encode(const RmsNorm& op, Encoder& encoder) {
  encoder.launch("cb_rms_norm", {op.x.rows, cb_row_threads},
                 rows_arguments(op.x, op.x, op.out, op.epsilon),
                 {binding(op.x), binding(op.weight), binding(op.out)});
}

void encode(const Rope& op, Encoder& encoder) {
  const CbRopeArguments arguments{.rows = rows_arguments(op.x, op.x, op.out, 0),
                                  .head_dim = narrow(op.frequencies.cols),
                                  .first_row = narrow(op.position.first_row),
                                  .interleaved = op.interleaved};
  encoder.launch(
      "cb_rope", Grid::cells(op.x.rows, op.x.cols / 2), arguments,
      {binding(op.x), binding(op.frequencies), binding(op.position.start), binding(op.out)});
}

void encode(const AttnResMix& op, Encoder& encoder) {
  const Index blocks = op.blocks.cols / op.running.cols;
  const CbAttnResArguments arguments{rows_arguments(op.blocks, op.running, op.out, op.epsilon),
                                     narrow(blocks)};
  const Tensor scores = encoder.scratch(Encoder::Role::kGeneral, op.out.rows, blocks + 1);
  encoder.launch("cb_attn_res_scores", {scores.rows * scores.cols, cb_row_threads}, arguments,
                 {binding(op.blocks), binding(op.running), binding(op.scorer), binding(scores)});
  encoder.launch("cb_attn_res_blend", Grid::cells(op.out), arguments,
                 {binding(op.blocks), binding(op.running), binding(scores), binding(op.out)});
}

}  // namespace colibri::gpu
