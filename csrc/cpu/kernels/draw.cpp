// The plain twin of metal/draw.metal. A reply on the CPU has its logits at hand, and uses
// core/sampling.h.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

double sum_of(std::span<const double> weights) {
  return std::accumulate(weights.begin(), weights.end(), 0.0);
}

// The last index with a weight whose predecessors do not pass `share` of the total.
Index index_at(std::span<const double> weights, float share) {
  const double target = share * sum_of(weights);
  double before = 0;
  Index found = 0;
  for (Index i = 0; i < std::ssize(weights) && before <= target; before += weights[i++]) {
    found = weights[i] > 0 ? i : found;
  }
  return found;
}

Draw::Result draw_row(std::vector<float> logits, const Draw::Request& request) {
  const Index count = std::ssize(logits);
  Draw::Result result{};
  result.is_finite = std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); });
  const auto forbidden =
      std::span(request.forbidden)
          .first(std::clamp<Index>(request.forbidden_count, 0, Draw::kMostForbidden));
  for (Index id = 0; id < count; ++id) {
    logits[id] = id >= request.known || std::ranges::count(forbidden, id) ? -INFINITY : logits[id];
  }
  const auto best = std::ranges::max_element(logits);
  std::vector<double> weights(round_up(count, Draw::kBlock));
  std::vector<double> blocks(weights.size() / Draw::kBlock);
  for (Index id = 0; id < count; ++id) {
    weights[id] = cb_exp((logits[id] - *best) * request.inverse_temperature);
    blocks[id / Draw::kBlock] += weights[id];
  }
  result.best = best - logits.begin();
  result.total = sum_of(blocks);
  for (Index i = 0; i < Draw::kTries; ++i) {
    const Index first = index_at(blocks, request.shares[0][i]) * Draw::kBlock;
    const Index id =
        first + index_at(std::span(weights).subspan(first, Draw::kBlock), request.shares[1][i]);
    Index count_before = 0;
    double weight_before = 0;
    for (Index other = 0; other < count; ++other) {
      if (logits[other] > logits[id] || (logits[other] == logits[id] && other < id)) {
        ++count_before;
        weight_before += weights[other];
      }
    }
    result.tries[i] = {float(id), float(weights[id]), float(count_before), float(weight_before)};
  }
  return result;
}

}  // namespace

void run(const Draw& op, Workspace&) {
  for (Index row = 0; row < op.logits.rows; ++row) {
    const float* logits = op.logits.row(row);
    *op.out.row<Draw::Result>(row) =
        draw_row({logits, logits + op.logits.cols}, *op.requests.row<Draw::Request>(row));
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
