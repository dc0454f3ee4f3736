// The indexer of sparse attention: scores for all earlier positions, and the choice among them.
#include <functional>
#include <numeric>

#include "cpu/kernels/pages.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

constexpr int kKeys = 3;                // with four vectors of heads, their sums fill the registers
constexpr Index kTaskRows = 16;         // that share one page of keys, widened once
constexpr Index kMostScores = 1 << 20;  // held at once, unless one row has more

// A row's queries as [dim, heads] and then its weights, with heads padded by zeros to whole
// vectors.
class ArrangedRow {
 public:
  static Index size(const IndexSelect& op) { return (op.keys.entry + 1) * padded_heads(op); }

  ArrangedRow(const IndexSelect& op, float* memory)
      : op_(op), heads_(padded_heads(op)), queries_(memory), weights_(memory + size(op) - heads_) {}

  void fill(Index row) const {
    const Index dim = op_.keys.entry;
    std::fill_n(queries_, size(op_), 0.0f);
    for (Index head = 0; head < op_.head_weights.cols; ++head) {
      weights_[head] = op_.head_weights.row(row)[head];
      for (Index i = 0; i < dim; ++i) {
        queries_[i * heads_ + head] = op_.q.row(row)[head * dim + i];
      }
    }
  }

  // The sort keys of `count` positions, whose entries follow one another.
  void score(const float* entries, Index count, uint* out) const {
    for (Index position = 0; position < count; position += kKeys) {
      const float* keys[kKeys];
      for (int k = 0; k < kKeys; ++k) {
        keys[k] = entries + std::min(position + k, count - 1) * op_.keys.entry;
      }
      Floats partials[kKeys] = {};
      Index head = 0;
      for (; head + 4 * kWidth <= heads_; head += 4 * kWidth) {
        add_heads<4>(keys, head, partials);
      }
      for (; head < heads_; head += kWidth) {
        add_heads<1>(keys, head, partials);
      }
      for (int k = 0; k < kKeys && position + k < count; ++k) {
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
    for (Index i = 0; i < op_.keys.entry; ++i, queries += heads_) {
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

// The span's rows [first, first + rows), each of which sees more positions than it may choose.
void select_rows(const IndexSelect& op, const Span& span, Index first, Index rows,
                 Workspace& workspace) {
  const Index longest = span.start + first + rows;
  const Index stride = round_up(ArrangedRow::size(op) + longest, 16);
  float* memory = workspace.prepared_inputs.get<float>(rows * stride);
  const auto arranged = [&](Index row) { return ArrangedRow(op, memory + row * stride); };
  const auto keys = [&](Index row) {
    auto* all = reinterpret_cast<uint*>(memory + row * stride + ArrangedRow::size(op));
    return std::span(all, span.start + first + row + 1);
  };

  workspace.pool.for_each(
      rows, [&](Index row, int) { arranged(row).fill(span.first_row + first + row); });
  // Neighbouring tasks are different rows on the same keys, which so stay in the cache.
  const Index bands = ceil_div(rows, kTaskRows);
  workspace.pool.for_each(ceil_div(longest, kAttentionBlock) * bands, [&](Index task, int thread) {
    const Index page = task / bands;
    const Index begin = page * kAttentionBlock;
    const Index end_row = std::min(rows, (task % bands + 1) * kTaskRows);
    const auto seen = [&](Index row) {
      return std::min<Index>(std::ssize(keys(row)) - begin, kAttentionBlock);
    };
    float* widened = workspace.per_thread[thread].get<float>(span.widened_size());
    const float* entries = span.floats(0, page, seen(end_row - 1), widened);
    for (Index row = task % bands * kTaskRows; row < end_row; ++row) {
      if (seen(row) > 0) {
        arranged(row).score(entries, seen(row), keys(row).data() + begin);
      }
    }
  });
  workspace.pool.for_each(rows, [&](Index row, int thread) {
    const std::span chosen(op.out.row<std::int32_t>(span.first_row + first + row), op.out.cols);
    choose(keys(row), chosen, workspace.per_thread[thread]);
  });
  workspace.kernel_uses["index_scores"] += rows;
}

void select_span(const IndexSelect& op, const Span& span, Workspace& workspace) {
  const Index seeing_few = std::clamp<Index>(op.out.cols - span.start, 0, span.rows);
  for (Index row = 0; row < seeing_few; ++row) {
    auto* chosen = op.out.row<std::int32_t>(span.first_row + row);
    std::fill_n(chosen, op.out.cols, -1);
    std::iota(chosen, chosen + span.start + row + 1, 0);
  }
  const Index step = std::max<Index>(1, kMostScores / (span.start + span.rows));
  for (Index first = seeing_few; first < span.rows; first += step) {
    select_rows(op, span, first, std::min(step, span.rows - first), workspace);
  }
}

}  // namespace

void run(const IndexSelect& op, Workspace& workspace) {
  for (Index number = 0; number < op.spans.count(); ++number) {
    select_span(op, Span::checked("index_select", op.spans, op.keys, op.q.rows, number), workspace);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
