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

  void contiguous(const char* name, const Tensor& tensor) const {
    require(tensor.contiguous(), operation, name, " with no gaps between rows");
  }

  void multiple(const char* name, Index value, Index step) const {
    require(step > 0 && value % step == 0, operation, name, " in multiples of ", step, ", got ",
            value);
  }

  void position(const Position& position) const {
    shape("a position", position.start, 1, 1);
    require(position.first_row >= 0, operation, "a first row of 0 or more");
  }

  // A row of uint64 values.
  void wide_row(const char* name, const Tensor& tensor) const {
    require(tensor.rows == 1 && tensor.cols % 2 == 0 && tensor.offset % 8 == 0, operation, name,
            " as one aligned row of 64-bit values");
  }

  void activation(const Activation& activation) const {
    if (activation.kind == Activation::Kind::kSitu) {
      require(activation.gate_cap > 0 && activation.up_cap > 0, operation, "positive caps, got ",
              activation.gate_cap, " and ", activation.up_cap);
    }
  }

  void convolution(const Tensor& taps, const Tensor& window, Index channels) const {
    shape("taps", taps, taps.rows, channels);
    shape("a window", window, taps.rows - 1, channels);
    contiguous("taps", taps);
    contiguous("a window", window);
  }

  void kda_state(const Tensor& state, Index heads) const {
    shape("a state", state, heads * state.cols, state.cols);
    contiguous("a state", state);
    multiple("a head width", state.cols, 8);
  }

  void cache(const Tensor& cache, Index kv_heads) const {
    multiple("cache rows", cache.rows, kv_heads);
    contiguous("a cache", cache);
  }

  const char* operation;
};

}  // namespace

void Embed::check() const {
  const Checker need{"embed"};
  require(table.layout.format != Format::kLattice, need.operation, "rows that are not rotated");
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

void Scale::check() const {
  Checker{"scale"}.like("out", out, x);
}

void Add::check() const {
  const Checker need{"add"};
  need.like("y", y, x);
  need.like("out", out, x);
}

void Clamp::check() const {
  const Checker need{"clamp"};
  require(limit >= 0, need.operation, "a limit of 0 or more, got ", limit);
  need.like("out", out, x);
}

void Gate::check() const {
  const Checker need{"gate"};
  need.like("up", up, gate);
  need.like("out", out, gate);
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
  need.position(position);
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

void KdaConvSilu::check() const {
  const Checker need{"kda_conv_silu"};
  need.convolution(taps, window, x.cols);
  need.like("out", out, x);
}

void KdaL2Norm::check() const {
  Checker{"kda_l2_norm"}.like("out", out, x);
}

void KdaState::check() const {
  const Checker need{"kda_state"};
  need.kda_state(state, beta.cols);
  need.shape("q", q, beta.rows, state.rows);
  need.like("k", k, q);
  need.like("v", v, q);
  need.like("decay", decay, q);
  need.like("out", out, q);
}

void KdaStep::check() const {
  const Checker need{"kda_step"};
  const Index heads = beta_logit.cols;
  need.kda_state(state, heads);
  need.shape("qkv", qkv, beta_logit.rows, 3 * state.rows);
  need.shape("out", out, qkv.rows, state.rows);
  need.like("decay logits", decay_logit, out);
  need.like("gate logits", gate_logit, out);
  need.convolution(taps, window, qkv.cols);
  need.shape("a decay bias", decay_bias, 1, state.rows);
  need.shape("log rates", log_rate, 1, heads);
  need.shape("a norm weight", norm_weight, 1, state.cols);
}

void KvWrite::check() const {
  const Checker need{"kv_write"};
  need.cache(cache, kv_heads);
  need.multiple("first columns", first.cols, kv_heads);
  need.multiple("second columns", second.cols, kv_heads);
  need.shape("second", second, first.rows, second.cols);
  need.shape("a cache", cache, cache.rows, (first.cols + second.cols) / kv_heads);
  need.position(position);
}

void KvClear::check() const {
  const Checker need{"kv_clear"};
  need.cache(cache, kv_heads);
  require(0 <= begin && begin <= end && end <= cache.rows / kv_heads, need.operation,
          "a range within ", cache.rows / kv_heads, " positions, got [", begin, ", ", end, ")");
}

void IndexSelect::check() const {
  const Checker need{"index_select"};
  need.cache(keys, 1);
  need.multiple("a key width", keys.cols, 8);
  need.shape("q", q, head_weights.rows, head_weights.cols * keys.cols);
  need.shape("out", out, q.rows, out.cols);
  need.contiguous("out", out);
  need.position(position);
}

void Attention::check() const {
  const Checker need{"attention"};
  need.cache(cache, kv_heads);
  need.multiple("query columns", q.cols, heads);
  need.multiple("output columns", out.cols, heads);
  need.multiple("heads", heads, kv_heads);
  need.shape("out", out, q.rows, out.cols);
  for (const Index width : {key_dim(), value_dim(), value_offset, cache.cols}) {
    need.multiple("key and value widths", width, 8);
  }
  require(key_dim() <= cache.cols && value_offset >= 0 && value_offset <= cache.cols - value_dim(),
          need.operation, "keys and values within an entry of ", cache.cols, ", got keys of ",
          key_dim(), " and values of ", value_dim(), " from ", value_offset);
  if (selected) {
    require(kv_heads == 1, need.operation, "one head in the cache for a selection, got ", kv_heads);
    need.shape("a selection", *selected, q.rows, selected->cols);
    need.contiguous("a selection", *selected);
  }
  need.position(position);
}

void Route::check() const {
  const Checker need{"route"};
  require(ids.cols <= logits.cols, need.operation, "a top-k of at most ", logits.cols, ", got ",
          ids.cols);
  if (bias) {
    need.shape("a bias", *bias, 1, logits.cols);
  }
  need.shape("ids", ids, logits.rows, ids.cols);
  need.like("weights", weights, ids);
  need.contiguous("ids", ids);
  need.contiguous("weights", weights);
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
  need.shape("outputs", outputs, ids.rows * ids.cols, layout.down.rows);
}

void MoeBlockEnd::check() const {
  const Checker need{"moe_block_end"};
  need.shape("out", out, weights.rows, outputs.cols);
  need.shape("outputs", outputs, weights.rows * weights.cols, out.cols);
  need.contiguous("weights", weights);
}

}  // namespace colibri
