// The launches of metal/kda.metal, kda_stages.metal and short_conv.metal.
#include "core/errors.h"
#include "gpu/encoder.h"

namespace colibri::gpu {
namespace {

// What the fused step and the state's stage have in common.
CbKdaArguments head_arguments(Index dim, Index state_offset, const Tensor& decay,
                              const Tensor& beta, const Tensor& out) {
  require(dim <= cb_kda_max_dim && state_offset % 16 == 0, "kda",
          "an aligned state and heads of at most ", cb_kda_max_dim, " on a GPU, got ", dim);
  CbKdaArguments arguments{};
  arguments.rows = narrow(out.rows);
  arguments.heads = narrow(beta.cols);
  arguments.dim = narrow(dim);
  arguments.threads = narrow(ceil_div(dim, cb_kda_columns) * cb_lanes);
  arguments.decay_stride = narrow(decay.stride);
  arguments.beta_stride = narrow(beta.stride);
  arguments.out_stride = narrow(out.stride);
  return arguments;
}

}  // namespace

void encode(const ShortConv& op, Encoder& encoder) {
  CbShortConvArguments arguments{};
  arguments.window_offset = op.window_offset;
  arguments.rows = rows_arguments(op.x, op.x, op.out, 0);
  arguments.rows.rows = narrow(op.x.rows / op.slots.count());
  arguments.taps = narrow(op.taps.rows);
  arguments.slot_stride = narrow(op.slots.table.stride / 2);
  arguments.advance = op.advance;
  Launch& launch =
      encoder.launch("cb_short_conv", Grid::cells(op.out), arguments,
                     {binding(op.x), binding(op.taps), binding(op.slots.table), binding(op.out)});
  launch.indirect = op.slots.storage;
  launch.writes_indirect = op.advance;
}

void encode(const KdaConvSilu& op, Encoder& encoder) {
  const CbConvArguments arguments{rows_arguments(op.x, op.x, op.out, 0), narrow(op.taps.rows)};
  encoder.launch("cb_kda_conv_silu", Grid::cells(1, op.x.cols), arguments,
                 {binding(op.x), binding(op.taps), binding(op.window), binding(op.out)});
}

void encode(const KdaL2Norm& op, Encoder& encoder) {
  encoder.launch("cb_kda_l2_norm", {op.x.rows, cb_lanes},
                 rows_arguments(op.x, op.x, op.out, op.factor), {binding(op.x), binding(op.out)});
}

void encode(const KdaState& op, Encoder& encoder) {
  CbKdaArguments arguments =
      head_arguments(op.state.cols, op.state.offset, op.decay, op.beta, op.out);
  arguments.q_stride = narrow(op.q.stride);
  arguments.k_stride = narrow(op.k.stride);
  arguments.v_stride = narrow(op.v.stride);
  encoder.launch("cb_kda_state", {arguments.heads, arguments.threads}, arguments,
                 {binding(op.q), binding(op.k), binding(op.v), binding(op.decay), binding(op.beta),
                  binding(op.state), binding(op.out)});
}

void encode(const KdaStep& op, Encoder& encoder) {
  CbKdaArguments arguments =
      head_arguments(op.dim(), op.state_offset, op.decay_logit, op.beta_logit, op.out);
  arguments.window_offset = op.window_offset;
  arguments.state_offset = op.state_offset;
  arguments.slot_stride = narrow(op.slots.table.stride / 2);
  arguments.advance = op.advance;
  arguments.rows = narrow(op.out.rows / op.slots.count());
  arguments.taps = narrow(op.taps.rows);
  arguments.q_stride = narrow(op.qkv.stride);
  arguments.gate_stride = narrow(op.gate_logit.stride);
  arguments.key_heads = narrow(op.key_heads());
  arguments.head_decays = narrow(op.head_decays());
  arguments.silu_gate = op.silu_gate;
  arguments.cyclic_keys = op.cyclic_keys;
  arguments.log_floor = op.log_floor;
  arguments.epsilon = op.epsilon;
  const HalfInput wanted =
      op.dim() == cb_step_cols ? encoder.wanted_halves(op.out) : HalfInput::none(op.out);
  arguments.form = wanted.form;
  Launch& launch = encoder.launch(
      "cb_kda_step", {op.slots.count() * op.heads(), arguments.threads}, arguments,
      {binding(op.qkv), binding(op.decay_logit), binding(op.beta_logit), binding(op.gate_logit),
       binding(op.taps), binding(op.decay_bias), binding(op.log_rate), binding(op.norm_weight),
       binding(op.slots.table), binding(op.out), binding(wanted.halves), binding(wanted.scales)});
  launch.indirect = op.slots.storage;
  launch.work = (3 * arguments.rows + 8 * kByteWork) * op.slots.count() * op.out.cols * op.dim();
  launch.writes_indirect = op.advance;
}

}  // namespace colibri::gpu
