#include "core/operations.h"

#include <cmath>

#include "core/errors.h"

namespace colibri {
namespace {

// Checks on behalf of one operation, whose name every message carries.
struct Checker {
  void shape(const char* name, const Tensor& tensor, Index rows, Index cols) const {
    require(tensor.rows == rows && tensor.cols == cols, operation, name, " of shape [", rows, ", ",
            cols, "], got [", tensor.rows, ", ", tensor.cols, "]");
  }

  void like(const char* name, const Tensor& tensor, const Tensor& model) const {
    shape(name, tensor, model.rows, model.cols);
  }

  // Of `size`, or 1 if the only one is to be repeated.
  static Index or_one(Index given, Index size) { return given == 1 ? 1 : size; }

  void contiguous(const char* name, const Tensor& tensor) const {
    require(tensor.contiguous(), operation, name, " with no gaps between rows");
  }

  void multiple(const char* name, Index value, Index step) const {
    require(step > 0 && value % step == 0, operation, name, " in multiples of ", step, ", got ",
            value);
  }

  void spans(const Spans& spans, Index rows) const {
    shape("starts", spans.starts, spans.count(), 1);
    multiple("rows", rows, spans.count());
    require(spans.first_row >= 0, operation, "a first row of 0 or more");
  }

  void addresses(const Tensor& table) const {
    require(table.cols % 2 == 0 && table.stride % 2 == 0 && table.offset % 8 == 0, operation,
            "a table as aligned rows of 64-bit addresses");
  }

  void slots(const Slots& slots, Index rows) const {
    shape("a slot table", slots.table, slots.count(), 2);
    addresses(slots.table);
    multiple("rows", rows, slots.count());
  }

  void offset(const char* name, Index bytes) const {
    require(bytes >= 0 && bytes % 4 == 0, operation, name, " of 0 or more in multiples of 4, got ",
            bytes);
  }

  void pages(const Pages& pages, const Spans& spans) const {
    constexpr Index kMaxSide = Index{1} << 30;
    shape("a page table", pages.table, spans.count(), pages.table.cols);
    addresses(pages.table);
    offset("a page offset", pages.offset);
    for (const Index side : {pages.heads, pages.entry, pages.head_positions}) {
      require(side > 0 && side < kMaxSide, operation, "pages with sides from 1 to 2^30, got ",
              side);
    }
    require(pages.type != PageType::kInt8 || pages.head_positions == kAttentionBlock, operation,
            "8-bit pages of 128 positions, got ", pages.head_positions);
  }

  // A row of uint64 values.
  void wide_row(const char* name, const Tensor& tensor) const {
    require(tensor.rows == 1 && tensor.cols % 2 == 0 && tensor.offset % 8 == 0, operation, name,
            " as one aligned row of 64-bit values");
  }

  void activation(const Activation& activation) const {
    if (activation.kind == Activation::Kind::kSitu ||
        activation.kind == Activation::Kind::kLimited) {
      require(activation.gate_cap > 0 && activation.up_cap > 0, operation, "positive caps, got ",
              activation.gate_cap, " and ", activation.up_cap);
    }
  }

  void taps(const Tensor& taps, Index channels) const {
    shape("taps", taps, taps.rows, channels);
    contiguous("taps", taps);
  }

  const char* operation;
};

}  // namespace

void Embed::check() const {
  const Checker need{"embed"};
  require(!is_rotated(table.layout.format), need.operation, "rows that are not rotated");
  need.shape("ids", ids, out.rows, 1);
  need.shape("out", out, ids.rows, table.layout.cols);
}

void Matmul::check() const {
  const Checker need{"matmul"};
  need.multiple("weight rows", weights.layout.rows, heads);
  need.multiple("input rows", x.rows, heads);
  need.shape("x", x, x.rows, weights.layout.cols);
  need.shape("out", out, x.rows, weights.layout.rows / heads);
}

void Copy::check() const {
  Checker{"copy"}.like("out", out, x);
}

void Scale::check() const {
  Checker{"scale"}.like("out", out, x);
}

void Add::check() const {
  const Checker need{"add"};
  need.shape("y", y, need.or_one(y.rows, x.rows), x.cols);
  need.like("out", out, x);
}

void Clamp::check() const {
  const Checker need{"clamp"};
  require(limit >= 0, need.operation, "a limit of 0 or more, got ", limit);
  require(!soft || (limit > 0 && std::isfinite(limit)), need.operation,
          "a soft limit that is positive and finite, got ", limit);
  need.like("out", out, x);
}

void PositionScale::check() const {
  const Checker need{"position_scale"};
  require(floor >= 1, need.operation, "a floor of 1 or more, got ", floor);
  need.spans(spans, x.rows);
  need.like("out", out, x);
}

void Gate::check() const {
  const Checker need{"gate"};
  need.shape("a gate", gate, need.or_one(gate.rows, up.rows), need.or_one(gate.cols, up.cols));
  need.like("out", out, up);
  need.activation(activation);
}

void RmsNorm::check() const {
  const Checker need{"rms_norm"};
  need.shape("a weight", weight, 1, x.cols);
  need.like("out", out, x);
}

void LayerNorm::check() const {
  const Checker need{"layer_norm"};
  need.shape("a weight", weight, 1, x.cols);
  need.like("a bias", bias, weight);
  need.like("out", out, x);
}

void Rope::check() const {
  const Checker need{"rope"};
  need.wide_row("frequencies", frequencies);
  need.multiple("columns", x.cols, frequencies.cols);
  need.multiple("rows", x.rows, rows_per_position);
  need.spans(spans, x.rows / rows_per_position);
  need.like("out", out, x);
}

void AttnResMix::check() const {
  const Checker need{"attn_res_mix"};
  need.shape("blocks", blocks, running.rows, blocks.cols);
  need.multiple("block columns", blocks.cols, running.cols);
  require(blocks.cols / running.cols <= kMaxResidualBlocks, need.operation, "at most ",
          kMaxResidualBlocks, " blocks, got ", blocks.cols / running.cols);
  need.shape("a scorer", scorer, 1, running.cols);
  need.like("out", out, running);
}

void ShortConv::check() const {
  const Checker need{"short_conv"};
  need.taps(taps, x.cols);
  need.slots(slots, x.rows);
  need.offset("a window offset", window_offset);
  need.like("out", out, x);
}

void KdaConvSilu::check() const {
  const Checker need{"kda_conv_silu"};
  need.taps(taps, x.cols);
  need.shape("a window", window, taps.rows - 1, x.cols);
  need.contiguous("a window", window);
  need.like("out", out, x);
}

void KdaL2Norm::check() const {
  Checker{"kda_l2_norm"}.like("out", out, x);
}

void KdaState::check() const {
  const Checker need{"kda_state"};
  need.shape("a state", state, beta.cols * state.cols, state.cols);
  need.contiguous("a state", state);
  need.multiple("a head width", state.cols, 8);
  need.shape("q", q, beta.rows, state.rows);
  need.like("k", k, q);
  need.like("v", v, q);
  need.like("decay", decay, q);
  need.like("out", out, q);
}

void KdaStep::check() const {
  const Checker need{"kda_step"};
  const Index inner = heads() * dim();
  need.multiple("a head width", dim(), 8);
  need.shape("out", out, beta_logit.rows, inner);
  need.multiple("heads", heads(), key_heads());
  need.shape("qkv", qkv, out.rows, 2 * key_heads() * dim() + inner);
  need.shape("decay logits", decay_logit, out.rows, heads() * need.or_one(head_decays(), dim()));
  need.like("gate logits", gate_logit, out);
  need.taps(taps, 3 * inner);
  need.shape("a decay bias", decay_bias, 1, decay_logit.cols);
  need.shape("log rates", log_rate, 1, heads());
  need.shape("a norm weight", norm_weight, 1, dim());
  need.slots(slots, qkv.rows);
  need.offset("a window offset", window_offset);
  need.offset("a state offset", state_offset);
}

void KvWrite::check() const {
  const Checker need{"kv_write"};
  need.spans(spans, first.rows);
  need.pages(pages, spans);
  need.multiple("first columns", first.cols, pages.heads);
  need.multiple("second columns", second.cols, pages.heads);
  need.shape("second", second, first.rows, second.cols);
  const Index entry = (first.cols + second.cols) / pages.heads;
  require(pages.entry == entry, need.operation, "a cache with entries of ", entry, ", got ",
          pages.entry);
  need.shape("an overflow mark", overflow, 1, 1);
}

void KvClear::check() const {
  const Checker need{"kv_clear"};
  need.multiple("cache rows", cache.rows, kv_heads);
  need.contiguous("a cache", cache);
  require(0 <= begin && begin <= end && end <= cache.rows / kv_heads, need.operation,
          "a range within ", cache.rows / kv_heads, " positions, got [", begin, ", ", end, ")");
}

void IndexSelect::check() const {
  const Checker need{"index_select"};
  need.spans(spans, q.rows);
  need.pages(keys, spans);
  require(keys.heads == 1, need.operation, "one head of keys, got ", keys.heads);
  require(keys.type != PageType::kInt8, need.operation, "keys as float32 or halves, got 8 bits");
  need.multiple("a key width", keys.entry, 8);
  need.shape("q", q, head_weights.rows, head_weights.cols * keys.entry);
  need.shape("out", out, q.rows, out.cols);
  need.contiguous("out", out);
}

void Attention::check() const {
  const Checker need{"attention"};
  need.spans(spans, q.rows);
  need.pages(pages, spans);
  need.multiple("query columns", q.cols, heads);
  need.multiple("output columns", out.cols, heads);
  need.multiple("heads", heads, pages.heads);
  need.shape("out", out, q.rows, out.cols);
  for (const Index width : {key_dim(), value_dim(), value_offset, pages.entry}) {
    need.multiple("key and value widths", width, 8);
  }
  require(
      key_dim() <= pages.entry && value_offset >= 0 && value_offset <= pages.entry - value_dim(),
      need.operation, "keys and values within an entry of ", pages.entry, ", got keys of ",
      key_dim(), " and values of ", value_dim(), " from ", value_offset);
  if (selected) {
    require(pages.heads == 1, need.operation, "one head in the cache for a selection, got ",
            pages.heads);
    need.shape("a selection", *selected, q.rows, selected->cols);
    need.contiguous("a selection", *selected);
    require(window == 0 && !distance_bias, need.operation,
            "no window and no bias by distance with a selection");
  }
  require(window >= 0, need.operation, "a window of 0 or more, got ", window);
  if (sinks) {
    need.shape("sinks", *sinks, 1, heads);
  }
  if (distance_bias) {
    need.shape("a bias by distance", *distance_bias, q.rows, heads * bias_extent());
  }
}

void Route::check() const {
  const Checker need{"route"};
  require(ids.cols <= experts(), need.operation, "a top-k of at most ", experts(), ", got ",
          ids.cols);
  if (bias) {
    need.shape("a bias", *bias, 1, experts());
  }
  if (shared_weights) {
    require(scoring == Scoring::kSigmoid, need.operation, "sigmoids for shared experts");
    need.shape("shared weights", *shared_weights, logits.rows, shared());
    need.contiguous("shared weights", *shared_weights);
  }
  if (expert_scales) {
    need.shape("the experts' scales", *expert_scales, 1, logits.cols);
  }
  need.shape("ids", ids, logits.rows, ids.cols);
  need.like("weights", weights, ids);
  need.contiguous("ids", ids);
  need.contiguous("weights", weights);
}

void Draw::check() const {
  const Checker need{"draw"};
  require(logits.cols <= kMostTokens, need.operation, "at most ", kMostTokens, " tokens, got ",
          logits.cols);
  need.shape("requests", requests, logits.rows, sizeof(Request) / 4);
  need.shape("out", out, logits.rows, sizeof(Result) / 4);
  need.contiguous("requests", requests);
  need.contiguous("out", out);
}

void MoeBlockBegin::check() const {
  const Checker need{"moe_block_begin"};
  require(layout.up.rows == layout.gate.rows && layout.up.cols == layout.gate.cols &&
              layout.down.cols == layout.gate.rows,
          need.operation, "gate and up of one shape, with as many rows as down has columns");
  need.shape("x", x, ids.rows, layout.gate.cols);
  need.contiguous("ids", ids);
  need.wide_row("a table", table);
  need.activation(activation);
  if (biases) {
    need.shape("biases", *biases, table.cols / 2, 2 * layout.gate.rows + layout.down.rows);
  }
  need.shape("outputs", outputs, ids.rows * ids.cols, layout.down.rows);
}

void MoeBlockEnd::check() const {
  const Checker need{"moe_block_end"};
  need.shape("out", out, weights.rows, outputs.cols);
  need.shape("outputs", outputs, weights.rows * weights.cols, out.cols);
  need.contiguous("weights", weights);
}

}  // namespace colibri
