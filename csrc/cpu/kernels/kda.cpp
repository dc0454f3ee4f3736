// Kimi Delta Attention. A task takes one head through a span's rows, so its state stays in cache.
#include <functional>
#include <utility>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/wide.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

// Key a goes to partial sum a % kKeyPartials.
constexpr int kKeyPartials = 8;
constexpr Index kTaskChannels = 512;  // of a convolution on its own

// Some channels of the convolution's earlier inputs, oldest first.
struct Window {
  float* row(Index index) const { return values + index * stride; }

  float* values;
  Index stride;
};

// Channels [first, first + count) of one row; x, the window and out start at channel `first`.
void convolve(const float* x, const Tensor& taps, Window window, Index first, Index count,
              float* out) {
  std::fill_n(out, count, 0.0f);
  for (Index j = 0; j < taps.rows; ++j) {
    const float* tap = taps.row(j) + first;
    const float* input = j + 1 < taps.rows ? window.row(j) : x;
    for (Index i = 0; i < count; ++i) {
      out[i] = fma(tap[i], input[i], out[i]);
    }
    if (j > 0) {
      std::copy_n(input, count, window.row(j - 1));
    }
  }
}

[[gnu::flatten]] void conv_silu(const float* x, const Tensor& taps, Window window, Index first,
                                Index count, float* out) {
  convolve(x, taps, window, first, count, out);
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

// The canonical butterfly.
template <typename Vector>
Vector join_partials(const Vector (&p)[kKeyPartials]) {
  return ((p[0] + p[4]) + (p[2] + p[6])) + ((p[1] + p[5]) + (p[3] + p[7]));
}

// One head at one position; each pointer leads to `dim` values.
struct HeadInput {
  const float* q;
  const float* k;
  const float* v;
  const float* decay;
  float beta;
};

// The delta rule for kVectors vectors of values from column `first`. Keys are taken one partial
// sum after another, so that the sums in hand stay in registers.
template <typename Vector, int kVectors>
void update_columns(const HeadInput in, Index dim, Index first, float* state, float* out) {
  constexpr Index kLanes = sizeof(Vector) / sizeof(float);
  Vector partials[kVectors][kKeyPartials];
  const auto sum_over_keys = [&](const auto& add_key) {
    for (int partial = 0; partial < kKeyPartials; ++partial) {
      Vector sums[kVectors] = {};
      for (Index a = partial; a < dim; a += kKeyPartials) {
        add_key(a, state + a * dim + first, sums);
      }
      for (int b = 0; b < kVectors; ++b) {
        partials[b][partial] = sums[b];
      }
    }
  };

  sum_over_keys([&](Index a, const float* cells, Vector* recalled) {
    const auto key = broadcast<Vector>(in.k[a]);
    for (int b = 0; b < kVectors; ++b) {
      recalled[b] = fma(key, load<Vector>(cells + b * kLanes) * in.decay[a], recalled[b]);
    }
  });
  Vector corrections[kVectors];
  for (int b = 0; b < kVectors; ++b) {
    corrections[b] =
        in.beta * (load<Vector>(in.v + first + b * kLanes) - join_partials(partials[b]));
  }

  sum_over_keys([&](Index a, float* cells, Vector* answers) {
    const float decay = in.decay[a];
    const auto key = broadcast<Vector>(in.k[a]);
    const auto query = broadcast<Vector>(in.q[a]);
    for (int b = 0; b < kVectors; ++b) {
      const Vector updated = fma(key, corrections[b], load<Vector>(cells + b * kLanes) * decay);
      store(cells + b * kLanes, updated);
      answers[b] = fma(query, updated, answers[b]);
    }
  });
  for (int b = 0; b < kVectors; ++b) {
    store(out + first + b * kLanes, join_partials(partials[b]));
  }
}

// state: [dim keys, dim values].
void delta_rule(const HeadInput& in, Index dim, float* state, float* out) {
  constexpr int kVectors = 4;
  Index first = 0;
  for (; first + kVectors * kWideLanes <= dim; first += kVectors * kWideLanes) {
    update_columns<Wide, kVectors>(in, dim, first, state, out);
  }
  for (; first < dim; first += kWidth) {
    update_columns<Floats, 1>(in, dim, first, state, out);
  }
}

// For what the hardware would not foresee: rows far apart, and a state that is read in strides.
// Unless they are inlined early, GCC takes these for functions without effect and drops them.
[[gnu::always_inline]] inline void prefetch_floats(const float* values, Index count) {
  constexpr Index kLineFloats = 16;
  for (Index i = 0; i < count; i += kLineFloats) {
    __builtin_prefetch(values + i, 0, 2);
  }
}

// Where a head's q, k or v starts in a row of qkv.
Index input_column(const KdaStep& op, Index head, Index part) {
  const Index key_heads = op.key_heads();
  const Index key_head = op.cyclic_keys ? head % key_heads : head / (op.heads() / key_heads);
  return (part * key_heads + (part < 2 ? key_head : head)) * op.dim();
}

[[gnu::always_inline]] inline void prefetch_row(const KdaStep& op, Index row, Index head,
                                                const Index* columns) {
  const Index dim = op.dim();
  const Index first = head * dim;
  for (Index part = 0; part < 3; ++part) {
    prefetch_floats(op.qkv.row(row) + columns[part], dim);
  }
  prefetch_floats(op.decay_logit.row(row) + head * op.head_decays(), op.head_decays());
  prefetch_floats(op.gate_logit.row(row) + first, dim);
  prefetch_floats(op.out.row(row) + first, dim);
}

// What one head carries from row to row.
struct HeadMemory {
  static Index size(const KdaStep& op) { return (op.dim() + 3 * (op.taps.rows - 1)) * op.dim(); }

  HeadMemory(const KdaStep& op, Index span, Index head) {
    const ulong slot = *op.slots.table.row<ulong>(span);
    require(slot != 0, "kda_step", "a slot for each span");
    state = reinterpret_cast<float*>(slot + op.state_offset) + head * op.dim() * op.dim();
    float* window = reinterpret_cast<float*>(slot + op.window_offset) + head * op.dim();
    for (Index part = 0; part < 3; ++part) {
      windows[part] = {window + part * op.out.cols, op.taps.cols};
    }
  }

  // Goes on with a copy in `memory`, which has size(op) floats.
  void detach(const KdaStep& op, float* memory) {
    const Index dim = op.dim();
    float* next = std::copy_n(std::exchange(state, memory), dim * dim, memory);
    for (Window& window : windows) {
      const Window kept = std::exchange(window, {next, dim});
      for (Index j = 0; j + 1 < op.taps.rows; ++j) {
        next = std::copy_n(kept.row(j), dim, next);
      }
    }
  }

  float* state;
  Window windows[3];  // of q, k and v
};

[[gnu::flatten]] void step_head(const KdaStep& op, Index span, Index head, HeadMemory memory,
                                float* working) {
  const Index dim = op.dim();
  const Index first = head * dim;
  const Index rows = op.out.rows / op.slots.count();
  const Index end_row = (span + 1) * rows;
  float* q = working;
  float* k = q + dim;
  float* v = k + dim;
  float* decay = v + dim;
  const Index decays = op.head_decays();
  const Index columns[3] = {input_column(op, head, 0), input_column(op, head, 1),
                            input_column(op, head, 2)};
  const float* bias = op.decay_bias.row(0) + head * decays;
  const float* norm_weight = op.norm_weight.row(0);
  const float rate = cb_exp(op.log_rate.row(0)[head]);
  const float log_floor = op.log_floor;

  prefetch_floats(memory.state, dim * dim);
  for (Index row = span * rows; row < end_row; ++row) {
    if (row + 1 < end_row) {
      prefetch_row(op, row + 1, head, columns);
    }
    for (Index part = 0; part < 3; ++part) {
      const Index channel = part * op.out.cols + first;
      conv_silu(op.qkv.row(row) + columns[part], op.taps, memory.windows[part], channel, dim,
                q + part * dim);
    }
    l2_norm(q, dim, 1.0f / sqrt(static_cast<float>(dim)), q);
    l2_norm(k, dim, 1.0f, k);
    const float* decay_logit = op.decay_logit.row(row) + head * decays;
    if (cb_is_unbounded(log_floor)) {
      for (Index i = 0; i < decays; ++i) {
        decay[i] = cb_kda_unbounded_decay(decay_logit[i], bias[i], rate);
      }
    } else {
      for (Index i = 0; i < decays; ++i) {
        decay[i] = cb_kda_decay(decay_logit[i], bias[i], rate, log_floor);
      }
    }
    std::fill(decay + decays, decay + dim, decay[0]);

    float* out = op.out.row(row) + first;
    const float beta = cb_sigmoid(op.beta_logit.row(row)[head]);
    delta_rule({q, k, v, decay, beta}, dim, memory.state, out);

    const float* gate = op.gate_logit.row(row) + first;
    const float inverse =
        cb_inverse_rms(canonical_dot<kHeadPartials>(out, out, dim), dim, op.epsilon);
    for (Index i = 0; i < dim; ++i) {
      out[i] = out[i] * inverse * norm_weight[i] * cb_sigmoid(gate[i]);
    }
    for (Index i = 0; op.silu_gate && i < dim; ++i) {
      out[i] *= gate[i];
    }
  }
}

}  // namespace

void run(const ShortConv& op, Workspace& workspace) {
  const Index span_tasks = ceil_div(op.x.cols, kTaskChannels);
  const Index rows = op.x.rows / op.slots.count();
  const Index history = op.taps.rows - 1;
  workspace.pool.for_each(op.slots.count() * span_tasks, [&](Index task, int thread) {
    const Index span = task / span_tasks;
    const Index first = task % span_tasks * kTaskChannels;
    const Index count = std::min(kTaskChannels, op.x.cols - first);
    const ulong slot = *op.slots.table.row<ulong>(span);
    require(slot != 0, "short_conv", "a slot for each span");
    Window window{reinterpret_cast<float*>(slot + op.window_offset) + first, op.x.cols};
    if (!op.advance) {
      float* copy = workspace.per_thread[thread].get<float>(history * count);
      const Window kept = std::exchange(window, {copy, count});
      for (Index j = 0; j < history; ++j) {
        std::copy_n(kept.row(j), count, window.row(j));
      }
    }
    for (Index row = span * rows; row < (span + 1) * rows; ++row) {
      const float* x = op.x.row(row) + first;
      float* out = op.out.row(row) + first;
      convolve(x, op.taps, window, first, count, out);
      std::transform(out, out + count, x, out, std::plus());
    }
  });
}

void run(const KdaConvSilu& op, Workspace& workspace) {
  workspace.pool.for_each(ceil_div(op.x.cols, kTaskChannels), [&](Index task, int) {
    const Index first = task * kTaskChannels;
    const Index count = std::min(kTaskChannels, op.x.cols - first);
    const Window window{op.window.row(0) + first, op.window.stride};
    for (Index row = 0; row < op.x.rows; ++row) {
      conv_silu(op.x.row(row) + first, op.taps, window, first, count, op.out.row(row) + first);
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
  workspace.pool.for_each(op.beta.cols, [&](Index head, int) {
    const Index first = head * dim;
    for (Index row = 0; row < op.out.rows; ++row) {
      const HeadInput in{op.q.row(row) + first, op.k.row(row) + first, op.v.row(row) + first,
                         op.decay.row(row) + first, op.beta.row(row)[head]};
      delta_rule(in, dim, op.state.row(first), op.out.row(row) + first);
    }
  });
}

void run(const KdaStep& op, Workspace& workspace) {
  const Index row_floats = 4 * op.dim();  // q, k, v and the decay
  workspace.pool.for_each(op.slots.count() * op.heads(), [&](Index task, int thread) {
    const Index span = task / op.heads();
    const Index head = task % op.heads();
    float* working = workspace.per_thread[thread].get<float>(row_floats + HeadMemory::size(op));
    HeadMemory memory(op, span, head);
    if (!op.advance) {
      memory.detach(op, working + row_floats);
    }
    step_head(op, span, head, memory, working);
  });
}

}  // namespace colibri::cpu::COLIBRI_ISA
