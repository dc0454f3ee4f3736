// The indexer of sparse attention: scores for all earlier positions, and the choice among them.
#include <functional>
#include <numeric>

#include "core/errors.h"
#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

constexpr int kKeys = 3;                // with four vectors of heads, their sums fill the registers
constexpr Index kTaskKeys = 768;        // a multiple of that
constexpr Index kMostScores = 1 << 20;  // held at once, unless one row has more

// A row's queries as [dim, heads] and then its weights, with heads padded by zeros to whole
// vectors.
class ArrangedRow {
 public:
  static Index size(const IndexSelect& op) { return (op.keys.cols + 1) * padded_heads(op); }

  ArrangedRow(const IndexSelect& op, float* memory)
      : op_(op), heads_(padded_heads(op)), queries_(memory), weights_(memory + size(op) - heads_) {}

  void fill(Index row) const {
    const Index dim = op_.keys.cols;
    std::fill_n(queries_, size(op_), 0.0f);
    for (Index head = 0; head < op_.head_weights.cols; ++head) {
      weights_[head] = op_.head_weights.row(row)[head];
      for (Index i = 0; i < dim; ++i) {
        queries_[i * heads_ + head] = op_.q.row(row)[head * dim + i];
      }
    }
  }

  // The sort keys of positions [first, end).
  void score(Index first, Index end, uint* out) const {
    for (Index position = first; position < end; position += kKeys) {
      const float* keys[kKeys];
      for (int k = 0; k < kKeys; ++k) {
        keys[k] = op_.keys.row(std::min(position + k, end - 1));
      }
      Floats partials[kKeys] = {};
      Index head = 0;
      for (; head + 4 * kWidth <= heads_; head += 4 * kWidth) {
        add_heads<4>(keys, head, partials);
      }
      for (; head < heads_; head += kWidth) {
        add_heads<1>(keys, head, partials);
      }
      for (int k = 0; k < kKeys && position + k < end; ++k) {
        out[position + k] = cb_sort_key(join_lanes(partials[k]));
      }
    }
  }

 private:
  static Index padded_heads(const IndexSelect& op) {
    return round_up(op.head_weights.cols, kWidth);
  }

  template <int kVectors>
  [[gnu::always_inline]] void add_heads(const float* const* keys, Index first_head,
                                        Floats* partials) const {
    Floats dots[kKeys][kVectors] = {};
    const float* queries = queries_ + first_head;
    for (Index i = 0; i < op_.keys.cols; ++i, queries += heads_) {
#pragma GCC unroll 4
      for (int k = 0; k < kKeys; ++k) {
        const Floats key = splat(keys[k][i]);
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) {
          dots[k][j] = fma(load(queries + j * kWidth), key, dots[k][j]);
        }
      }
    }
#pragma GCC unroll 4
    for (int k = 0; k < kKeys; ++k) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        const Floats positive = dots[k][j] > 0 ? dots[k][j] : Floats{};
        partials[k] = fma(load(weights_ + first_head + j * kWidth), positive, partials[k]);
      }
    }
  }

  const IndexSelect& op_;
  Index heads_;
  float* queries_;
  float* weights_;
};

// The positions of the highest keys, in rising order.
void choose(std::span<const uint> keys, std::span<std::int32_t> chosen, Scratch& scratch) {
  const std::span<uint> ranked(scratch.get<uint>(std::ssize(keys)), keys.size());
  std::ranges::copy(keys, ranked.begin());
  const auto last = ranked.begin() + std::ssize(chosen) - 1;
  std::nth_element(ranked.begin(), last, ranked.end(), std::greater());
  const uint cut = *last;
  Index ties_wanted = std::count(ranked.begin(), last + 1, cut);
  auto next = chosen.begin();
  for (Index position = 0; position < std::ssize(keys); ++position) {
    if (keys[position] > cut || (keys[position] == cut && ties_wanted-- > 0)) {
      *next++ = static_cast<std::int32_t>(position);
    }
  }
}

// Rows [first, first + rows), each of which sees more positions than it may choose.
void select_rows(const IndexSelect& op, Index start, Index first, Index rows,
                 Workspace& workspace) {
  const Index longest = start + first + rows;
  const Index stride = round_up(ArrangedRow::size(op) + longest, 16);
  float* memory = workspace.prepared_inputs.get<float>(rows * stride);
  const auto arranged = [&](Index row) { return ArrangedRow(op, memory + row * stride); };
  const auto keys = [&](Index row) {
    auto* all = reinterpret_cast<uint*>(memory + row * stride + ArrangedRow::size(op));
    return std::span(all, start + first + row + 1);
  };

  workspace.pool.for_each(rows, [&](Index row, int) { arranged(row).fill(first + row); });
  // Neighbouring tasks are different rows on the same keys, which so stay in the cache.
  workspace.pool.for_each(ceil_div(longest, kTaskKeys) * rows, [&](Index task, int) {
    const Index begin = task / rows * kTaskKeys;
    const std::span<uint> own = keys(task % rows);
    arranged(task % rows)
        .score(begin, std::min<Index>(begin + kTaskKeys, std::ssize(own)), own.data());
  });
  workspace.pool.for_each(rows, [&](Index row, int thread) {
    const std::span chosen(op.out.row<std::int32_t>(first + row), op.out.cols);
    choose(keys(row), chosen, workspace.per_thread[thread]);
  });
  workspace.kernel_uses["index_scores"] += rows;
}

}  // namespace

void run(const IndexSelect& op, Workspace& workspace) {
  const Index start = checked_start("index_select", op.position, op.q.rows, op.keys.rows);
  const Index seeing_few = std::clamp<Index>(op.out.cols - start, 0, op.q.rows);
  for (Index row = 0; row < seeing_few; ++row) {
    auto* chosen = op.out.row<std::int32_t>(row);
    std::fill_n(chosen, op.out.cols, -1);
    std::iota(chosen, chosen + start + row + 1, 0);
  }
  const Index step = std::max<Index>(1, kMostScores / (start + op.q.rows));
  for (Index first = seeing_few; first < op.q.rows; first += step) {
    select_rows(op, start, first, std::min(step, op.q.rows - first), workspace);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
