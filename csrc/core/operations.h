// The operations that models are written in and that every backend implements.
// docs/arithmetic.md gives the order of each sum. `check` throws InputError on a wrong shape.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "core/buffer.h"

namespace colibri {

// Positions whose softmax is taken at once, before it is merged with the earlier ones.
inline constexpr Index kAttentionBlock = 128;
inline constexpr Index kMaxResidualBlocks = 127;

// Row r of an operation is at position start[0] + first_row + r of the sequence.
struct Position {
  Tensor start;  // [1, 1] int32
  Index first_row;
};

struct Activation {
  enum class Kind {
    kSilu,     // silu(gate) * up
    kSitu,     // both capped by tanh, times sigmoid(gate)
    kSigmoid,  // sigmoid(gate) * up
  };
  Kind kind;
  float gate_cap;
  float up_cap;
};

// An expert's matrices, at offsets from its address.
struct ExpertLayout {
  MatrixLayout gate;  // [hidden, in]
  MatrixLayout up;    // [hidden, in]
  MatrixLayout down;  // [out, hidden]
};

struct Embed {
  void check() const;
  Matrix table;  // [vocabulary, width]
  Tensor ids;    // [rows, 1] int32
  Tensor out;    // [rows, width]
};

// out = x * weights^T. The weights are `heads` stacked matrices, and row r uses number r % heads.
struct Matmul {
  void check() const;
  Tensor x;        // [rows, in]
  Matrix weights;  // [heads * width, in]
  Index heads;
  Tensor out;  // [rows, width]
};

// out = factor * x
struct Scale {
  void check() const;
  Tensor x;
  float factor;
  Tensor out;
};

// out = x + factor * y
struct Add {
  void check() const;
  Tensor x;
  Tensor y;
  float factor;
  Tensor out;
};

// out = x, limited to [-limit, limit]
struct Clamp {
  void check() const;
  Tensor x;
  float limit;
  Tensor out;
};

struct Gate {
  void check() const;
  Tensor gate;
  Tensor up;
  Activation activation;
  Tensor out;
};

struct RmsNorm {
  void check() const;
  Tensor x;       // [rows, width]
  Tensor weight;  // [1, width]
  float epsilon;
  Tensor out;
};

// RMSNorm of x less its mean, plus a bias.
struct LayerNorm {
  void check() const;
  Tensor x;       // [rows, width]
  Tensor weight;  // [1, width]
  Tensor bias;    // [1, width]
  float epsilon;
  Tensor out;
};

// Turns pair j of each head by position * frequency[j], and writes it at j and j + head_dim / 2.
struct Rope {
  void check() const;
  Tensor x;            // [rows, heads * head_dim]
  Tensor frequencies;  // [1, head_dim]: head_dim / 2 uint64, in 2^-64 of a turn
  Position position;
  Index rows_per_position;  // above 1 where each head is a row of its own
  bool interleaved;         // pair j is read from 2j and 2j + 1, not from where it is written
  Tensor out;               // apart from x
};

// The softmax-weighted blend of a row's finished blocks and its running sum.
struct AttnResMix {
  void check() const;
  Tensor blocks;   // [rows, count * width]
  Tensor running;  // [rows, width]
  Tensor scorer;   // [1, width]: the norm's weight times the projection
  float epsilon;
  Tensor out;  // [rows, width], apart from the inputs
};

// Causal convolution of each channel over time, then SiLU. Advances the window.
struct KdaConvSilu {
  void check() const;
  Tensor x;       // [rows, channels]
  Tensor taps;    // [width, channels]; the last tap meets the current row
  Tensor window;  // [width - 1, channels]: earlier inputs, oldest first
  Tensor out;
};

// out = factor * x / |x|, row by row.
struct KdaL2Norm {
  void check() const;
  Tensor x;
  float factor;
  Tensor out;
};

// The delta rule, row after row. Advances the state.
struct KdaState {
  void check() const;
  Tensor q;  // [rows, heads * dim], as are k, v, decay and out
  Tensor k;
  Tensor v;
  Tensor decay;
  Tensor beta;   // [rows, heads]
  Tensor state;  // [heads * dim keys, dim values]
  Tensor out;
};

// All of KDA between its projections: the three stages above, the decay and the gated output norm.
struct KdaStep {
  void check() const;
  Tensor qkv;          // [rows, 3 * heads * dim]
  Tensor decay_logit;  // [rows, heads * dim]
  Tensor beta_logit;   // [rows, heads]
  Tensor gate_logit;   // [rows, heads * dim]
  Tensor taps;         // [width, 3 * heads * dim]
  Tensor decay_bias;   // [1, heads * dim]
  Tensor log_rate;     // [1, heads]
  Tensor norm_weight;  // [1, dim]
  float log_floor;     // of the decay; minus infinity for the unbounded form, by softplus
  float epsilon;
  Tensor window;  // [width - 1, 3 * heads * dim]
  Tensor state;   // [heads * dim keys, dim values]
  Tensor out;     // [rows, heads * dim]
};

// Sets each head's cache entry at the row's position to its part of `first`, then of `second`:
// key and value in grouped-query attention, latent and shared key in MLA.
struct KvWrite {
  void check() const;
  Tensor first;   // [rows, kv_heads * a]
  Tensor second;  // [rows, kv_heads * b]
  Index kv_heads;
  Position position;
  Tensor cache;  // [kv_heads * capacity, a + b]
};

// Zeroes positions [begin, end) of each head.
struct KvClear {
  void check() const;
  Tensor cache;  // [kv_heads * capacity, entry]
  Index kv_heads;
  Index begin;
  Index end;
};

// Picks the earlier positions that each row is to attend to, in rising order. A position's score is
// the sum over heads of weight * max(0, query . key), and a tie goes to the earlier one. A row that
// sees no more than top_k takes them all, followed by -1.
struct IndexSelect {
  void check() const;
  Tensor q;             // [rows, heads * dim]
  Tensor head_weights;  // [rows, heads]
  Tensor keys;          // [capacity, dim]
  Position position;
  Tensor out;  // [rows, top_k] int32
};

// Causal attention. A key is the start of a cache entry and a value is its part from
// `value_offset`: 0 in absorbed MLA, where the latent is both.
struct Attention {
  void check() const;
  Index key_dim() const { return q.cols / heads; }
  Index value_dim() const { return out.cols / heads; }
  Index capacity() const { return cache.rows / kv_heads; }

  Tensor q;      // [rows, heads * key_dim]
  Tensor cache;  // [kv_heads * capacity, entry]
  Index heads;
  Index kv_heads;
  Index value_offset;
  float scale;
  Position position;
  std::optional<Tensor> selected;  // from IndexSelect: the only positions to read
  Tensor out;                      // [rows, heads * value_dim]
};

// Picks each row's best experts, best first; a tie goes to the lower id.
struct Route {
  enum class Scoring {
    kSigmoid,  // the score is sigmoid(logit)
    kSoftmax,  // the score is the logit, and the weight its softmax over all experts
  };
  void check() const;
  Tensor logits;               // [rows, experts]
  std::optional<Tensor> bias;  // [1, experts]: counts in the choice, not in the weight
  Scoring scoring;
  bool normalize;  // divide the chosen weights by their sum
  float scale;
  Tensor ids;      // [rows, top_k] int32
  Tensor weights;  // [rows, top_k]
};

// Computes each chosen expert that has an address in the table, and leaves the other outputs as
// they are. Run again with another table, it computes the experts that have arrived since.
struct MoeBlockBegin {
  void check() const;
  Tensor x;      // [rows, in]
  Tensor ids;    // [rows, top_k] int32
  Tensor table;  // [1, 2 * experts]: a uint64 address for each expert, or 0
  std::vector<std::shared_ptr<Buffer>> storage;  // what those addresses may point into
  ExpertLayout layout;
  Activation activation;
  Tensor outputs;  // [rows * top_k, out]
};

// Adds up the experts' outputs in the router's order, whatever order they were computed in.
struct MoeBlockEnd {
  void check() const;
  Tensor outputs;  // [rows * top_k, width]
  Tensor weights;  // [rows, top_k]
  Tensor out;      // [rows, width]
};

using Operation = std::variant<Embed, Matmul, Scale, Add, Clamp, Gate, RmsNorm, LayerNorm, Rope,
                               AttnResMix, KdaConvSilu, KdaL2Norm, KdaState, KdaStep, KvWrite,
                               KvClear, IndexSelect, Attention, Route, MoeBlockBegin, MoeBlockEnd>;

}  // namespace colibri
