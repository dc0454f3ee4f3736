// The operations that models are written in and that every backend implements.
// docs/architecture.md gives the order of each sum. `check` throws InputError on a wrong shape.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "core/buffer.h"

namespace colibri {

// Positions whose softmax is taken at once, before it is merged with the earlier ones. A page
// holds one such block, so paging changes no bit.
inline constexpr Index kAttentionBlock = 128;
inline constexpr Index kMaxResidualBlocks = 127;

using Storage = std::vector<std::shared_ptr<Buffer>>;

// An operation's rows divide evenly among the spans, in order. Row r of span s is at position
// starts[s] + first_row + r of that span's sequence.
struct Spans {
  Index count() const { return starts.rows; }

  Tensor starts;  // [count, 1] int32
  Index first_row;
};

// How a page holds its numbers. All but float32 are for fast arithmetic alone.
//
// kInt8 cuts an entry into groups of 32 numbers, of which the last may be short. A group's scale is
// its largest magnitude / 127, rounded to a half. A code is number / scale, rounded to nearest even
// and limited to [-127, 127], or 0 if the scale is 0 or not finite. It stands for code * scale.
enum class PageType { kFloat32, kHalf, kInt8 };
inline constexpr Index kPageGroup = 32;

// One attention cache of each span. Position p of head h of span s is at the address
//   table[s][p / 128] + offset + h * head_bytes() + p % 128 * entry_bytes().
// With kInt8, a head's 128 entries are followed by [128, groups()] halves, their scales.
// Pages are aligned to 16 bytes. Past a span's last page the table holds 0, which nothing follows.
struct Pages {
  Index capacity() const { return table.cols / 2 * kAttentionBlock; }
  Index groups() const { return type == PageType::kInt8 ? ceil_div(entry, kPageGroup) : 0; }
  Index entry_bytes() const {
    return entry * (type == PageType::kFloat32 ? 4 : type == PageType::kHalf ? 2 : 1);
  }
  Index position_bytes() const { return entry_bytes() + 2 * groups(); }
  Index head_bytes() const { return head_positions * position_bytes(); }

  Tensor table;     // [spans, 2 * pages]: uint64 addresses
  Storage storage;  // what those addresses may point into
  Index offset;     // bytes
  Index heads;
  Index entry;  // numbers for one position of one head
  PageType type;
  Index head_positions;  // above 128 where the pages are parts of one flat cache
};

// Where each span keeps its recurrent state. Slots are aligned to 16 bytes.
struct Slots {
  Index count() const { return table.rows; }

  Tensor table;     // [spans, 2]: a uint64 address
  Storage storage;  // what those addresses may point into
};

struct Activation {
  enum class Kind {
    kSilu,     // silu(gate) * up
    kSitu,     // both capped by tanh, times sigmoid(gate)
    kSigmoid,  // sigmoid(gate) * up
    kGelu,     // the tanh form of GELU(gate), times up
    kLimited,  // gate * sigmoid(1.702 * gate) * (up + 1), with gate capped above and up on both
               // sides
    kProduct,  // gate * up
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

// out = x, bit for bit, whatever the words hold.
struct Copy {
  void check() const;
  Tensor x;
  Tensor out;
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
  Tensor y;  // like x, or one row that is added to each
  float factor;
  Tensor out;
};

// out = x, limited to [-limit, limit]
struct Clamp {
  void check() const;
  Tensor x;
  float limit;
  bool soft;  // as limit * tanh(x / limit)
  Tensor out;
};

// out = x * (1 + slope * ln(max(1, (position + 1) / floor))), which sharpens attention as it
// widens.
struct PositionScale {
  void check() const;
  Tensor x;
  Spans spans;
  float slope;
  float floor;
  Tensor out;
};

struct Gate {
  void check() const;
  Tensor gate;  // like up, but a single row or a single column is repeated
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
  Spans spans;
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

// out = x + the causal convolution of each channel over time
struct ShortConv {
  void check() const;
  Tensor x;     // [rows, channels]
  Tensor taps;  // [width, channels]; the last tap meets the current row
  Slots slots;
  Index window_offset;  // bytes from a slot to its [width - 1, channels], oldest first
  bool advance;         // if false, the window stays as it was
  Tensor out;           // apart from x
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
//
// In Gated DeltaNet, neighbouring heads share the inputs of their query and key, and a head has one
// decay. Taps and windows are still each head's own, so that no head waits for another.
struct KdaStep {
  void check() const;
  Index heads() const { return beta_logit.cols; }
  Index dim() const { return norm_weight.cols; }
  Index key_heads() const { return (qkv.cols - out.cols) / (2 * dim()); }
  Index head_decays() const { return decay_logit.cols / heads(); }

  Tensor qkv;          // [rows, (2 * key_heads + heads) * dim]
  Tensor decay_logit;  // [rows, heads * dim] or [rows, heads]
  Tensor beta_logit;   // [rows, heads]
  Tensor gate_logit;   // [rows, heads * dim]
  Tensor taps;         // [width, 3 * heads * dim]
  Tensor decay_bias;   // one row like those of decay_logit
  Tensor log_rate;     // [1, heads]
  Tensor norm_weight;  // [1, dim]
  float log_floor;     // of the decay; minus infinity for the unbounded form, by softplus
  float epsilon;
  bool silu_gate;    // or else the output's gate is a sigmoid
  bool cyclic_keys;  // head i takes key head i mod key_heads, and neighbours share none
  Slots slots;
  Index window_offset;  // bytes from a slot to its [width - 1, 3 * heads * dim]
  Index state_offset;   // and to its [heads * dim keys, dim values]
  bool advance;         // if false, the window and the state stay as they were
  Tensor out;           // [rows, heads * dim]
};

// Sets each head's cache entry at the row's position to its part of `first`, then of `second`:
// key and value in grouped-query attention, latent and shared key in MLA.
// Halves are rounded to nearest even.
struct KvWrite {
  void check() const;
  Tensor first;   // [rows, pages.heads * a]
  Tensor second;  // [rows, pages.heads * b]
  Spans spans;
  Pages pages;      // with entries of a + b
  Tensor overflow;  // [1, 1]: set to NaN if a finite number is beyond the half range,
                    // unless the pages hold float32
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
  Pages keys;           // one head, with entries of dim; never kInt8
  Spans spans;
  Tensor out;  // [rows, top_k] int32
};

// Causal attention. A key is the start of a cache entry and a value is its part from
// `value_offset`: 0 in absorbed MLA, where the latent is both.
struct Attention {
  void check() const;
  Index key_dim() const { return q.cols / heads; }
  Index value_dim() const { return out.cols / heads; }
  Index bias_extent() const { return distance_bias ? distance_bias->cols / heads : 0; }
  Index first_seen(Index position) const {
    return window > 0 && position >= window ? position + 1 - window : 0;
  }

  Tensor q;  // [rows, heads * key_dim]
  Pages pages;
  Index heads;
  Index value_offset;
  float scale;
  Spans spans;
  std::optional<Tensor> selected;  // from IndexSelect: the only positions to read
  // A row sees so many positions, its own included, or all if this is 0. Pages that lie wholly
  // before the window of a span's first row need not exist.
  Index window;
  std::optional<Tensor> sinks;  // [1, heads]: one more score in the softmax, which has no value
  // [rows, heads * extent]. Number d of a head is added to its scaled score d positions back.
  std::optional<Tensor> distance_bias;
  Tensor out;  // [rows, heads * value_dim]
};

// Picks each row's best experts, best first; a tie goes to the lower id.
struct Route {
  enum class Scoring {
    kSigmoid,  // the score is sigmoid(logit)
    kSoftmax,  // the score is the logit, and the weight its softmax over all experts
  };
  void check() const;
  Index shared() const { return shared_weights ? shared_weights->cols : 0; }
  Index experts() const { return logits.cols - shared(); }

  Tensor logits;               // [rows, experts + shared]
  std::optional<Tensor> bias;  // [1, experts]: counts in the choice, not in the weight
  Scoring scoring;
  bool normalize;  // divide the chosen weights by their sum
  float scale;
  Tensor ids;      // [rows, top_k] int32
  Tensor weights;  // [rows, top_k]
  // [rows, shared], with kSigmoid: of experts that every row takes. They count in the sum.
  std::optional<Tensor> shared_weights;
  std::optional<Tensor> expert_scales;  // [1, experts + shared]: a last factor on each weight
};

// Computes each chosen expert that has an address in the table, and leaves the other outputs as
// they are. Run again with another table, it computes the experts that have arrived since.
struct MoeBlockBegin {
  // Which of a block's experts the table lists. It changes no result, and saves work.
  enum class Lot {
    kOnly,   // as many as there are
    kFirst,  // some that are at hand
    // Others. This has the tensors and temporaries of kFirst, and no other block is compiled or run
    // between the two, so the inputs need not be prepared again.
    kLater,
  };
  // A slot is a row's choice of an expert. If a block has more than kLotSlots, then on a GPU each
  // of its lots must have at most kLotExperts, whose slots are within kLotSlots or the rows.
  // Its time and memory can then follow the lot, and not the block.
  static constexpr Index kLotSlots = 2048;
  static constexpr Index kLotExperts = 16;

  void check() const;
  Tensor x;         // [rows, in]
  Tensor ids;       // [rows, top_k] int32
  Tensor table;     // [1, 2 * experts]: a uint64 address for each expert, or 0
  Storage storage;  // what those addresses may point into
  ExpertLayout layout;
  Activation activation;
  std::optional<Tensor> biases;  // [experts, 2 * hidden + out]: for gate, up and down
  Tensor outputs;                // [rows * top_k, out]
  Lot lot;
};

// Adds up the experts' outputs in the router's order, whatever order they were computed in.
struct MoeBlockEnd {
  void check() const;
  Tensor outputs;  // [rows * top_k, width]
  Tensor weights;  // [rows, top_k]
  Tensor out;      // [rows, width]
};

// Draws a few tokens from each row's softmax, and says enough of each to tell whether it passes the
// filters. The logits then need not leave a GPU. Its sums have no canonical order.
//
// A token's weight is e^((logit - highest) * inverse temperature), or 0 if it is ruled out. A try
// takes the block of kBlock tokens at which their running weight passes one share of the total, and
// then the token at which the block's own passes another share. Among equal logits, the lower id
// ranks first.
struct Draw {
  static constexpr Index kTries = 4;
  static constexpr Index kBlock = 2048;
  static constexpr Index kMostTokens = 256 * kBlock;
  static constexpr Index kMostForbidden = 21;

  struct Request {
    float inverse_temperature;
    float shares[2][kTries];  // in [0, 1): of the whole, then of the block
    std::int32_t known;       // ids from this one on are ruled out
    std::int32_t forbidden_count;
    std::int32_t forbidden[kMostForbidden];  // and so are these
  };
  // Ids and counts are floats too.
  struct Result {
    float is_finite;  // 1 if all of the row's logits are; otherwise 0, and the rest means nothing
    float best;
    float total;
    float unused;
    struct {
      float id;
      float weight;
      float count_before;  // of the tokens that rank before it, as is the next
      float weight_before;
    } tries[kTries];
  };

  void check() const;
  Tensor logits;    // [rows, vocabulary]
  Tensor requests;  // a Request for each row
  Tensor out;       // a Result for each row
};

// The one list of operations. It makes the variant, and each backend's declarations.
// clang-format off
#define COLIBRI_OPERATIONS(X)                                                   \
  X(Embed) X(Matmul) X(Copy) X(Scale) X(Add) X(Clamp) X(PositionScale) X(Gate)  \
  X(RmsNorm) X(LayerNorm) X(Rope) X(AttnResMix) X(ShortConv)                    \
  X(KdaConvSilu) X(KdaL2Norm) X(KdaState) X(KdaStep)                            \
  X(KvWrite) X(KvClear) X(IndexSelect) X(Attention)                             \
  X(Route) X(MoeBlockBegin) X(MoeBlockEnd) X(Draw)
// clang-format on

// The list puts a comma before each name, so something must stand before the first.
template <typename Ignored, typename... Ops>
using VariantOfRest = std::variant<Ops...>;

#define COLIBRI_AFTER_COMMA(Op) , Op
using Operation = VariantOfRest<void COLIBRI_OPERATIONS(COLIBRI_AFTER_COMMA)>;
#undef COLIBRI_AFTER_COMMA

}  // namespace colibri
