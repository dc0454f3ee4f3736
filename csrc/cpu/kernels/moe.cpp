// The router and the routed experts.
#include <functional>

#include "core/errors.h"
#include "cpu/kernels/products.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

// Rows of one expert that are multiplied at once. With the next, this bounds the scratch memory.
constexpr Index kRunRows = 256;
// Experts are gathered into a batch, which shares its barriers, until it has this many rows.
constexpr Index kBatchRows = 256;

// A row's choice of an expert. The slot is row * top_k + rank.
struct Choice {
  auto operator<=>(const Choice&) const = default;
  Index expert;
  Index slot;
};

// The choices whose expert is in the table, by expert.
std::vector<Choice> present_choices(const MoeBlockBegin& op) {
  const Index experts = op.table.cols / 2;
  std::vector<Choice> choices;
  for (Index slot = 0; slot < op.outputs.rows; ++slot) {
    const Index expert = op.ids.row<std::int32_t>(0)[slot];
    require(expert >= 0 && expert < experts, "moe_block_begin", "expert ids below ", experts,
            ", got ", expert);
    if (op.table.row<ulong>(0)[expert] != 0) {
      choices.push_back({expert, slot});
    }
  }
  std::sort(choices.begin(), choices.end());
  return choices;
}

// How many choices from `first` on go through one expert together. It depends on the routing
// alone, never on which other experts are present, so neither does the kernel that is picked.
Index run_length(std::span<const Choice> choices, Index first) {
  const Index limit = std::min(kRunRows, std::ssize(choices) - first);
  Index length = 1;
  while (length < limit && choices[first + length].expert == choices[first].expert) {
    ++length;
  }
  return length;
}

// Gate and up as one matrix, if they are its alternate rows. Memory serves that twice as fast as
// every other row.
std::optional<MatrixLayout> joined_rows(const MatrixLayout& gate, const MatrixLayout& up) {
  MatrixLayout both = gate;
  both.rows *= 2;
  both.code_stride /= 2;
  both.scale_stride /= 2;
  const bool alike = up.format == gate.format && up.group == gate.group &&
                     up.bias_distance == gate.bias_distance &&
                     up.code_stride == 2 * both.code_stride && gate.code_stride == up.code_stride &&
                     up.scale_stride == 2 * both.scale_stride &&
                     gate.scale_stride == up.scale_stride;
  const bool alternate = alike && up.codes == gate.codes + both.code_stride &&
                         (gate.group == 0 || up.scales == gate.scales + both.scale_stride);
  return alternate ? std::optional(both) : std::nullopt;
}

// Puts the even numbers first, and then the odd ones.
void separate(float* values, Index pairs, float* spare) {
  std::copy_n(values, 2 * pairs, spare);
  for (Index i = 0; i < pairs; ++i) {
    values[i] = spare[2 * i];
    values[pairs + i] = spare[2 * i + 1];
  }
}

void run_batch(const MoeBlockBegin& op, std::span<const Choice> choices, Workspace& workspace) {
  const Index count = std::ssize(choices);
  const Index hidden = op.layout.gate.rows;
  float* scratch = workspace.expert_hidden.get<float>(2 * count * hidden);
  std::vector<float*> inputs(count), gates(count), ups(count), outputs(count);
  for (Index i = 0; i < count; ++i) {
    inputs[i] = op.x.row(choices[i].slot / op.ids.cols);
    gates[i] = scratch + 2 * i * hidden;
    ups[i] = gates[i] + hidden;
    outputs[i] = op.outputs.row(choices[i].slot);
  }

  const std::optional<MatrixLayout> joined = joined_rows(op.layout.gate, op.layout.up);
  std::vector<Product> widening;
  std::vector<Product> narrowing;
  for (Index first = 0, length = 0; first < count; first += length) {
    length = run_length(choices, first);
    const auto part = [&](const std::vector<float*>& rows) {
      return std::span(rows).subspan(first, length);
    };
    const auto* expert =
        reinterpret_cast<const std::uint8_t*>(op.table.row<ulong>(0)[choices[first].expert]);
    widening.push_back({{expert, joined.value_or(op.layout.gate)}, part(inputs), part(gates)});
    if (!joined) {
      widening.push_back({{expert, op.layout.up}, part(inputs), part(ups)});
    }
    narrowing.push_back({{expert, op.layout.down}, part(gates), part(outputs)});
  }

  const auto add_biases = [&](Index i, Index first, Index width, float* sums) {
    const float* biases = op.biases->row(choices[i].expert) + first;
    std::transform(sums, sums + width, biases, sums, std::plus());
  };
  multiply(widening, workspace);
  workspace.for_rows(count, hidden, [&](Index i, int thread) {
    if (joined) {
      separate(gates[i], hidden, workspace.per_thread[thread].get<float>(2 * hidden));
    }
    if (op.biases) {
      add_biases(i, 0, 2 * hidden, gates[i]);
    }
    activate(op.activation, gates[i], ups[i], hidden, gates[i]);
  });
  multiply(narrowing, workspace);
  if (op.biases) {
    workspace.for_rows(count, op.outputs.cols, [&](Index i, int) {
      add_biases(i, 2 * hidden, op.outputs.cols, outputs[i]);
    });
  }
}

void route_row(const Route& op, Index row, Scratch& scratch) {
  const Index experts = op.experts();
  const Index top_k = op.ids.cols;
  const bool sigmoid = op.scoring == Route::Scoring::kSigmoid;
  const float* logits = op.logits.row(row);
  const auto score = [&](Index expert) {
    return sigmoid ? cb_sigmoid(logits[expert]) : logits[expert];
  };

  // The inverted id in the low half sends a tie to the lower id.
  ulong* keys = scratch.get<ulong>(experts);
  for (Index expert = 0; expert < experts; ++expert) {
    const float biased = score(expert) + (op.bias ? op.bias->row(0)[expert] : 0.0f);
    keys[expert] = ulong{cb_sort_key(biased)} << 32 | ~static_cast<uint>(expert);
  }
  std::partial_sort(keys, keys + top_k, keys + experts, std::greater());

  std::int32_t* ids = op.ids.row<std::int32_t>(row);
  float* weights = op.weights.row(row);
  for (Index rank = 0; rank < top_k; ++rank) {
    ids[rank] = static_cast<std::int32_t>(~keys[rank]);
  }
  float shift = 0;
  if (op.shared_weights && op.normalize) {
    shift = *std::max_element(logits + experts, logits + op.logits.cols);
    for (Index rank = 0; rank < top_k; ++rank) {
      shift = std::max(shift, logits[ids[rank]]);
    }
    shift = std::min(shift, 0.0f);
  }
  const auto weight = [&](Index expert) {
    return sigmoid ? cb_lifted_sigmoid(logits[expert], shift)
                   : cb_exp(logits[expert] - logits[ids[0]]);
  };
  float total = 0;
  for (Index rank = 0; rank < top_k; ++rank) {
    weights[rank] = weight(ids[rank]);
    total += weights[rank];
  }
  for (Index expert = experts; expert < op.logits.cols; ++expert) {
    total += weight(expert);
  }
  float divisor = op.normalize ? total + 1e-20f : 1.0f;
  if (!op.normalize && !sigmoid) {
    divisor = canonical_sum<kHeadPartials>(experts, weight);
  }
  const auto finished = [&](float share, Index expert) {
    return share / divisor * op.scale * (op.expert_scales ? op.expert_scales->row(0)[expert] : 1);
  };
  for (Index rank = 0; rank < top_k; ++rank) {
    weights[rank] = finished(weights[rank], ids[rank]);
  }
  for (Index expert = experts; expert < op.logits.cols; ++expert) {
    op.shared_weights->row(row)[expert - experts] = finished(weight(expert), expert);
  }
}

}  // namespace

void run(const Route& op, Workspace& workspace) {
  workspace.for_rows(op.logits.rows, op.logits.cols, [&](Index row, int thread) {
    route_row(op, row, workspace.per_thread[thread]);
  });
}

void run(const MoeBlockBegin& op, Workspace& workspace) {
  const std::vector<Choice> choices = present_choices(op);
  for (Index first = 0, end = 0; first < std::ssize(choices); first = end) {
    while (end < std::ssize(choices) && end - first < kBatchRows) {
      end += run_length(choices, end);
    }
    run_batch(op, std::span(choices).subspan(first, end - first), workspace);
  }
}

void run(const MoeBlockEnd& op, Workspace& workspace) {
  const Index top_k = op.weights.cols;
  const Index width = op.out.cols;
  workspace.for_rows(op.out.rows, top_k * width, [&](Index row, int) {
    float* out = op.out.row(row);
    std::fill_n(out, width, 0.0f);
    for (Index rank = 0; rank < top_k; ++rank) {
      const float weight = op.weights.row(row)[rank];
      const float* output = op.outputs.row(row * top_k + rank);
      for (Index i = 0; i < width; ++i) {
        out[i] = fma(weight, output[i], out[i]);
      }
    }
  });
}

}  // namespace colibri::cpu::COLIBRI_ISA
