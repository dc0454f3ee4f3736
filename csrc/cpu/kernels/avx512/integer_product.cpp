// Integer products with a few inputs: one pass over the weights as stored, at the speed of memory.
//
// A server's core is bound by the latency of memory. So several rows are read side by side, each a
// stream for the hardware's prefetch, and the rows after them are asked for meanwhile.
#include "cpu/kernels/avx512/blocks.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

constexpr int kRowsAtOnce = 4;
constexpr Index kLeastPrefetchBytes = 4096;

// Four groups of an input, padded with zeros. Each has a quarter of every vector.
struct alignas(64) InputBlock {
  __m128i halves[2][kBlockGroups];
  __m128i corrections[kBlockGroups];
  __m128 scales[kBlockGroups];
};

Index input_bytes(Index cols) {
  return ceil_div(cols, kBlockGroups * kScaleGroup) * sizeof(InputBlock);
}

void prepare(const float* x, const MatrixLayout& weights, std::uint8_t* prepared) {
  auto* blocks = reinterpret_cast<InputBlock*>(prepared);
  const Index groups = weights.cols / kScaleGroup;
  blocks[(groups - 1) / kBlockGroups] = {};
  for (Index group = 0; group < groups; ++group) {
    const RoundedGroup rounded = round_group(x + group * kScaleGroup, weights.format);
    InputBlock& block = blocks[group / kBlockGroups];
    const Index quarter = group % kBlockGroups;
    block.halves[0][quarter] = rounded.halves[0];
    block.halves[1][quarter] = rounded.halves[1];
    block.corrections[quarter] = rounded.corrections;
    block.scales[quarter] = _mm_set1_ps(rounded.scale);
  }
}

inline Wide add_block(const WeightBlock& weights, Wide scales, const InputBlock& x, Wide sums) {
  __m512i dots = load<__m512i>(x.corrections);
  dots = _mm512_dpbusd_epi32(dots, weights.halves[0], load<__m512i>(x.halves[0]));
  dots = _mm512_dpbusd_epi32(dots, weights.halves[1], load<__m512i>(x.halves[1]));
  return fma(to_floats(dots), scales * load<Wide>(x.scales), sums);
}

template <Format kFormat, int kRows>
struct RowSums {
  // Adds `count` groups from `first`, at most a span.
  [[gnu::always_inline]] void add_span(const InputBlock* x, Index first, Index count) {
    constexpr Index kGroupBytes = group_code_bytes(kFormat);
    Wide scales[kRows];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      scales[i] = span_scales<kFormat>(weights, row + i, first, count);
      prefetch(weights.scales(row + i + rows_ahead) + first / kSpanGroups * span_scale_bytes);
    }
#pragma GCC unroll 4
    for (int done = 0; done < count; done += kBlockGroups) {
      const Index offset = (first + done) * kGroupBytes;
      const Index groups = std::min(kBlockGroups, count - done);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        for (Index line = 0; line < kBlockGroups * kGroupBytes; line += kLineBytes) {
          prefetch(weights.codes(row + i + rows_ahead) + offset + line);
        }
        sums[i] = add_block(load_block<kFormat>(weights.codes(row + i) + offset, groups),
                            permute(scales[i], kLaneNumbers / 4 + done),
                            x[(first + done) / kBlockGroups], sums[i]);
      }
    }
  }

  const MatrixView& weights;
  Index row;
  Index rows_ahead;
  Index span_scale_bytes;
  Wide sums[kRows] = {};
};

template <Format kFormat, int kRows>
void multiply_rows(const ProductTask& task, Index first_row, Index end_row) {
  const MatrixView weights = task.weights;
  const Index groups = weights.layout.cols / kScaleGroup;
  const Index rows_ahead =
      round_up(ceil_div(kLeastPrefetchBytes, weights.layout.code_stride), kRows);
  const Index span_scale_bytes = scale_offset(weights, kSpanGroups);
  for (Index row = first_row; row < end_row; row += kRows) {
    for (Index input = 0; input < std::ssize(task.outputs); ++input) {
      const auto* x = reinterpret_cast<const InputBlock*>(task.input(input));
      RowSums<kFormat, kRows> rows{weights, row, rows_ahead, span_scale_bytes};
      Index first = 0;
      for (; first + kSpanGroups <= groups; first += kSpanGroups) {
        rows.add_span(x, first, kSpanGroups);
      }
      if (first < groups) {
        rows.add_span(x, first, groups - first);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        task.outputs[input][row + i] = _mm512_reduce_add_ps(rows.sums[i]);
      }
    }
  }
}

void multiply(const ProductTask& task) {
  const Index rest = task.end - (task.end - task.first) % kRowsAtOnce;
  with_integer_format(task.weights.layout.format, [&]<Format kFormat>() {
    multiply_rows<kFormat, kRowsAtOnce>(task, task.first, rest);
    multiply_rows<kFormat, 1>(task, rest, task.end);
  });
}

}  // namespace

constinit const ProductKernel kIntegerProduct{"integer_products", input_bytes, prepare, multiply};

}  // namespace colibri::cpu::COLIBRI_ISA
