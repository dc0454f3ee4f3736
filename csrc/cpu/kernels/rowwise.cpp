// Operations in which each row stands alone.
#include "core/errors.h"
#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

[[gnu::flatten]] void limit_row(const float* x, Index count, float limit, bool soft, float* out) {
  if (soft) {
    std::transform(x, x + count, out, [limit](float each) { return cb_soft_clamp(each, limit); });
  } else {
    std::transform(x, x + count, out, [limit](float each) { return cb_clamp(each, limit); });
  }
}

}  // namespace

void run(const Embed& op, Workspace& workspace) {
  const MatrixView table = op.table.view();
  workspace.for_rows(op.out.rows, op.out.cols, [&](Index row, int) {
    const Index id = *op.ids.row<std::int32_t>(row);
    require(id >= 0 && id < table.layout.rows, "embed", "ids below ", table.layout.rows, ", got ",
            id);
    decode_row(table, id, op.out.row(row));
  });
}

void run(const Copy& op, Workspace& workspace) {
  workspace.for_rows(op.x.rows, op.x.cols, [&](Index row, int) {
    std::memmove(op.out.row(row), op.x.row(row), 4 * op.x.cols);
  });
}

void run(const Scale& op, Workspace& workspace) {
  workspace.for_rows(op.x.rows, op.x.cols, [&](Index row, int) {
    const float* x = op.x.row(row);
    const float factor = op.factor;
    float* out = op.out.row(row);
    for (Index i = 0; i < op.x.cols; ++i) {
      out[i] = factor * x[i];
    }
  });
}

void run(const Add& op, Workspace& workspace) {
  workspace.for_rows(op.x.rows, op.x.cols, [&](Index row, int) {
    const float* x = op.x.row(row);
    const float* y = op.y.row(0) + row * op.y.repeating_stride();
    const float factor = op.factor;
    float* out = op.out.row(row);
    for (Index i = 0; i < op.x.cols; ++i) {
      out[i] = fma(factor, y[i], x[i]);
    }
  });
}

void run(const Clamp& op, Workspace& workspace) {
  workspace.for_rows(op.x.rows, op.x.cols, [&](Index row, int) {
    limit_row(op.x.row(row), op.x.cols, op.limit, op.soft, op.out.row(row));
  });
}

void run(const PositionScale& op, Workspace& workspace) {
  const Index span_rows = op.x.rows / op.spans.count();
  workspace.for_rows(op.x.rows, op.x.cols, [&](Index row, int) {
    const Index position = first_position(op.spans, row / span_rows) + row % span_rows;
    const float factor = cb_position_factor(static_cast<uint>(position), op.slope, op.floor);
    std::transform(op.x.row(row), op.x.row(row) + op.x.cols, op.out.row(row),
                   [factor](float x) { return factor * x; });
  });
}

// Flattened, because a loop that calls a function is not vectorised.
[[gnu::flatten]] void activate(const Activation& activation, const float* gate, const float* up,
                               Index count, float* out) {
  const float gate_cap = activation.gate_cap;
  const float up_cap = activation.up_cap;
  const auto each = [&](auto function) { std::transform(gate, gate + count, up, out, function); };
  switch (activation.kind) {
    case Activation::Kind::kSilu:
      return each([](float g, float u) { return cb_silu(g) * u; });
    case Activation::Kind::kSitu:
      return each([=](float g, float u) { return cb_situ(g, u, gate_cap, up_cap); });
    case Activation::Kind::kSigmoid:
      return each([](float g, float u) { return cb_sigmoid(g) * u; });
    case Activation::Kind::kGelu:
      return each([](float g, float u) { return cb_gelu(g) * u; });
    case Activation::Kind::kLimited:
      return each([=](float g, float u) { return cb_limited_silu(g, u, gate_cap, up_cap); });
    case Activation::Kind::kProduct:
      return each([](float g, float u) { return g * u; });
  }
}

void run(const Gate& op, Workspace& workspace) {
  const Index width = op.out.cols;
  workspace.for_rows(op.out.rows, width, [&](Index row, int thread) {
    const float* gate = op.gate.row(0) + row * op.gate.repeating_stride();
    if (op.gate.cols < width) {
      float* repeated = workspace.per_thread[thread].get<float>(width);
      std::fill_n(repeated, width, *gate);
      gate = repeated;
    }
    activate(op.activation, gate, op.up.row(row), width, op.out.row(row));
  });
}

void run(const RmsNorm& op, Workspace& workspace) {
  const Index width = op.x.cols;
  workspace.for_rows(op.x.rows, width, [&](Index row, int) {
    const float* x = op.x.row(row);
    const float* weight = op.weight.row(0);
    float* out = op.out.row(row);
    const float inverse =
        cb_inverse_rms(canonical_dot<kRowPartials>(x, x, width), width, op.epsilon);
    for (Index i = 0; i < width; ++i) {
      out[i] = x[i] * inverse * weight[i];
    }
  });
}

void run(const LayerNorm& op, Workspace& workspace) {
  const Index width = op.x.cols;
  workspace.for_rows(op.x.rows, width, [&](Index row, int) {
    const float* x = op.x.row(row);
    float* out = op.out.row(row);
    const auto element = [&](Index i) { return x[i]; };
    const float mean = canonical_sum<kRowPartials>(width, element) / static_cast<float>(width);
    for (Index i = 0; i < width; ++i) {
      out[i] = x[i] - mean;
    }
    const float inverse =
        cb_inverse_rms(canonical_dot<kRowPartials>(out, out, width), width, op.epsilon);
    for (Index i = 0; i < width; ++i) {
      out[i] = fma(out[i] * inverse, op.weight.row(0)[i], op.bias.row(0)[i]);
    }
  });
}

void run(const Rope& op, Workspace& workspace) {
  const Index head_dim = op.frequencies.cols;
  const Index pairs = head_dim / 2;
  const Index step = op.interleaved ? 2 : 1;
  const Index partner = op.interleaved ? 1 : pairs;
  const Index span_rows = op.x.rows / op.spans.count();
  workspace.for_rows(op.x.rows, op.x.cols, [&](Index row, int thread) {
    const auto position = static_cast<uint>(first_position(op.spans, row / span_rows) +
                                            row % span_rows / op.rows_per_position);
    CbTurn* turns = workspace.per_thread[thread].get<CbTurn>(pairs);
    for (Index j = 0; j < pairs; ++j) {
      turns[j] = cb_turn(position, op.frequencies.row<ulong>(0)[j]);
    }
    for (Index head = 0; head < op.x.cols; head += head_dim) {
      const float* x = op.x.row(row) + head;
      float* out = op.out.row(row) + head;
      for (Index j = 0; j < pairs; ++j) {
        const float a = x[j * step];
        const float b = x[j * step + partner];
        out[j] = fma(a, turns[j].cosine, -(b * turns[j].sine));
        out[j + pairs] = fma(b, turns[j].cosine, a * turns[j].sine);
      }
    }
  });
}

void run(const AttnResMix& op, Workspace& workspace) {
  const Index width = op.running.cols;
  const Index blocks = op.blocks.cols / width;
  workspace.for_rows(op.out.rows, op.blocks.cols, [&](Index row, int) {
    const auto source = [&](Index j) {
      return j < blocks ? op.blocks.row(row) + j * width : op.running.row(row);
    };
    float scores[kMaxResidualBlocks + 1];
    float best = -INFINITY;
    for (Index j = 0; j <= blocks; ++j) {
      const float squares = canonical_dot<kRowPartials>(source(j), source(j), width);
      const float projection = canonical_dot<kRowPartials>(source(j), op.scorer.row(0), width);
      scores[j] = projection * cb_inverse_rms(squares, width, op.epsilon);
      best = std::max(best, scores[j]);
    }
    float total = 0;
    for (Index j = 0; j <= blocks; ++j) {
      scores[j] = cb_exp(scores[j] - best);
      total += scores[j];
    }
    float* out = op.out.row(row);
    std::fill_n(out, width, 0.0f);
    for (Index j = 0; j <= blocks; ++j) {
      const float share = scores[j] / total;
      const float* values = source(j);
      for (Index i = 0; i < width; ++i) {
        out[i] = fma(share, values[i], out[i]);
      }
    }
  });
}

}  // namespace colibri::cpu::COLIBRI_ISA
