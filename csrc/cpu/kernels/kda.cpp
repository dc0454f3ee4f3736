// Kimi Delta Attention. A task takes one head through all the rows, so its state stays in cache.
#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

// Key a goes to partial sum a % kKeyPartials.
constexpr int kKeyPartials = 8;

// Channels [first, first + count) of one row; x and out point at channel `first`.
[[gnu::flatten]] void conv_silu(const float* x, const Tensor& taps, const Tensor& window,
                                Index first, Index count, float* out) {
  std::fill_n(out, count, 0.0f);
  for (Index j = 0; j < taps.rows; ++j) {
    const float* tap = taps.row(j) + first;
    const float* input = j < window.rows ? window.row(j) + first : x;
    for (Index i = 0; i < count; ++i) {
      out[i] = fma(tap[i], input[i], out[i]);
    }
    if (j > 0) {
      std::copy_n(input, count, window.row(j - 1) + first);
    }
  }
  for (Index i = 0; i < count; ++i) {
    out[i] = cb_silu(out[i]);
  }
}

void l2_norm(const float* x, Index dim, float factor, float* out) {
  const float inverse = cb_inverse_length(canonical_dot<kHeadPartials>(x, x, dim));
  for (Index i = 0; i < dim; ++i) {
    out[i] = x[i] * inverse * factor;
  }
}

// One head at one position; each pointer leads to `dim` values.
struct HeadInput {
  const float* q;
  const float* k;
  const float* v;
  const float* decay;
  float beta;
};

// state: [dim keys, dim values]. partials: [dim / 8, kKeyPartials] vectors. `out` also holds the
// correction between the two passes.
void delta_rule(const HeadInput& in, Index dim, float* state, Floats* partials, float* out) {
  const Index vectors = dim / kWidth;
  std::fill_n(partials, vectors * kKeyPartials, Floats{});
  for (Index a = 0; a < dim; ++a) {
    const Floats decay = splat(in.decay[a]);
    const Floats key = splat(in.k[a]);
    for (Index b = 0; b < vectors; ++b) {
      Floats& recalled = partials[b * kKeyPartials + a % kKeyPartials];
      recalled = fma(key, load(state + a * dim + b * kWidth) * decay, recalled);
    }
  }
  for (Index b = 0; b < vectors; ++b) {
    const Floats recalled = join_vectors<kKeyPartials>(partials + b * kKeyPartials);
    store(out + b * kWidth, in.beta * (load(in.v + b * kWidth) - recalled));
  }

  std::fill_n(partials, vectors * kKeyPartials, Floats{});
  for (Index a = 0; a < dim; ++a) {
    const Floats decay = splat(in.decay[a]);
    const Floats key = splat(in.k[a]);
    const Floats query = splat(in.q[a]);
    for (Index b = 0; b < vectors; ++b) {
      float* cell = state + a * dim + b * kWidth;
      const Floats updated = fma(key, load(out + b * kWidth), load(cell) * decay);
      store(cell, updated);
      Floats& answer = partials[b * kKeyPartials + a % kKeyPartials];
      answer = fma(query, updated, answer);
    }
  }
  for (Index b = 0; b < vectors; ++b) {
    store(out + b * kWidth, join_vectors<kKeyPartials>(partials + b * kKeyPartials));
  }
}

[[gnu::flatten]] void step_head(const KdaStep& op, Index head, Scratch& scratch) {
  const Index dim = op.state.cols;
  const Index first = head * dim;
  Floats* partials = scratch.get<Floats>((kKeyPartials + 4) * dim / kWidth);
  float* q = reinterpret_cast<float*>(partials) + kKeyPartials * dim;
  float* k = q + dim;
  float* v = k + dim;
  float* decay = v + dim;
  const float* bias = op.decay_bias.row(0) + first;
  const float* norm_weight = op.norm_weight.row(0);
  const float rate = cb_exp(op.log_rate.row(0)[head]);
  const float log_floor = op.log_floor;

  for (Index row = 0; row < op.out.rows; ++row) {
    for (Index part = 0; part < 3; ++part) {
      const Index channel = part * op.state.rows + first;
      conv_silu(op.qkv.row(row) + channel, op.taps, op.window, channel, dim, q + part * dim);
    }
    l2_norm(q, dim, 1.0f / sqrt(static_cast<float>(dim)), q);
    l2_norm(k, dim, 1.0f, k);
    const float* decay_logit = op.decay_logit.row(row) + first;
    for (Index i = 0; i < dim; ++i) {
      decay[i] = cb_kda_decay(decay_logit[i], bias[i], rate, log_floor);
    }

    float* out = op.out.row(row) + first;
    const float beta = cb_sigmoid(op.beta_logit.row(row)[head]);
    delta_rule({q, k, v, decay, beta}, dim, op.state.row(first), partials, out);

    const float* gate = op.gate_logit.row(row) + first;
    const float inverse =
        cb_inverse_rms(canonical_dot<kHeadPartials>(out, out, dim), dim, op.epsilon);
    for (Index i = 0; i < dim; ++i) {
      out[i] = out[i] * inverse * norm_weight[i] * cb_sigmoid(gate[i]);
    }
  }
}

}  // namespace

void run(const KdaConvSilu& op, Workspace& workspace) {
  constexpr Index kTaskChannels = 512;
  workspace.pool.for_each(ceil_div(op.x.cols, kTaskChannels), [&](Index task, int) {
    const Index first = task * kTaskChannels;
    const Index count = std::min(kTaskChannels, op.x.cols - first);
    for (Index row = 0; row < op.x.rows; ++row) {
      conv_silu(op.x.row(row) + first, op.taps, op.window, first, count, op.out.row(row) + first);
    }
  });
}

void run(const KdaL2Norm& op, Workspace& workspace) {
  workspace.for_rows(op.x.rows, op.x.cols, [&](Index row, int) {
    l2_norm(op.x.row(row), op.x.cols, op.factor, op.out.row(row));
  });
}

void run(const KdaState& op, Workspace& workspace) {
  const Index dim = op.state.cols;
  workspace.pool.for_each(op.beta.cols, [&](Index head, int thread) {
    const Index first = head * dim;
    Floats* partials = workspace.per_thread[thread].get<Floats>(kKeyPartials * dim / kWidth);
    for (Index row = 0; row < op.out.rows; ++row) {
      const HeadInput in{op.q.row(row) + first, op.k.row(row) + first, op.v.row(row) + first,
                         op.decay.row(row) + first, op.beta.row(row)[head]};
      delta_rule(in, dim, op.state.row(first), partials, op.out.row(row) + first);
    }
  });
}

void run(const KdaStep& op, Workspace& workspace) {
  workspace.pool.for_each(op.beta_logit.cols, [&](Index head, int thread) {
    step_head(op, head, workspace.per_thread[thread]);
  });
}

}  // namespace colibri::cpu::COLIBRI_ISA
