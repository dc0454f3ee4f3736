// Integer products with a few inputs: one pass over the weights as stored, at the speed of memory.
//
// Several rows meet several inputs at once, so that a block of weights is unpacked once for them.
// A core is bound by the latency of memory, so the rows that follow are asked for meanwhile.
#include "cpu/kernels/avx512/blocks.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

constexpr int kRowsAtOnce = 4;
constexpr int kInputsAtOnce = 4;  // whose sums take half of the registers
constexpr Index kLeastPrefetchBytes = 8192;
#if defined(__AMX_TILE__)
constexpr Index kMostInputs = kInputsAtOnce;  // The matrix unit pays sooner than a register tile.
#else
constexpr Index kMostInputs = 2 * kInputsAtOnce;
#endif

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

// The sums of the lanes of four vectors.
inline __m128 join_rows(const Wide (&rows)[kRowsAtOnce]) {
  const auto pairs = [](Wide a, Wide b) {
    return _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  };
  const Wide low = pairs(rows[0], rows[2]);
  const Wide high = pairs(rows[1], rows[3]);
  const auto quarters = as_type<std::array<Floats, 2>>(Wide{pairs(low, high)});
  const Floats halves = quarters[0] + quarters[1];
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

template <Format kFormat, int kInputs>
class RowTile {
 public:
  // Rows past the task's end repeat its last; their results are dropped.
  RowTile(const ProductTask& task, Index first_row, Index first_input, Index rows_ahead)
      : weights_(task.weights), ahead_(first_row + rows_ahead) {
    for (int i = 0; i < kRowsAtOnce; ++i) {
      rows_[i] = std::min(first_row + i, task.end - 1);
    }
    for (int input = 0; input < kInputs; ++input) {
      x_[input] = reinterpret_cast<const InputBlock*>(task.input(first_input + input));
    }
  }

  // Adds `count` groups from `first`, at most a span.
  [[gnu::always_inline]] void add_span(Index first, Index count, Index span_scale_bytes) {
    constexpr Index kGroupBytes = group_code_bytes(kFormat);
    constexpr Index kBlockBytes = kBlockGroups * kGroupBytes;
    Wide scales[kRowsAtOnce];
    const std::uint8_t* codes[kRowsAtOnce];
#pragma GCC unroll 4
    for (int i = 0; i < kRowsAtOnce; ++i) {
      scales[i] = span_scales<kFormat>(weights_, rows_[i], first, count);
      codes[i] = weights_.codes(rows_[i]);
      prefetch(weights_.scales(ahead_ + i) + first / kSpanGroups * span_scale_bytes);
    }
    // In the order of their addresses, which memory serves faster than the order of use.
    const std::uint8_t* following = weights_.codes(ahead_);
#pragma GCC unroll 1
    for (int done = 0; done < count; done += kBlockGroups) {
      const Index offset = (first + done) * kGroupBytes;
      const Index groups = count == kSpanGroups ? kBlockGroups : count - done;
#pragma GCC unroll 4
      for (int i = 0; i < kRowsAtOnce; ++i) {
        for (Index line = 0; line < kBlockBytes; line += kLineBytes) {
          prefetch(following + offset * kRowsAtOnce + i * kBlockBytes + line);
        }
        const WeightBlock block = load_block<kFormat>(codes[i] + offset, groups);
        const Wide block_scales = permute(scales[i], kLaneNumbers / 4 + done);
#pragma GCC unroll 4
        for (int input = 0; input < kInputs; ++input) {
          const InputBlock& x = x_[input][(first + done) / kBlockGroups];
          sums[input][i] = add_block(block, block_scales, x, sums[input][i]);
        }
      }
    }
  }

  Wide sums[kInputs][kRowsAtOnce] = {};

 private:
  const MatrixView& weights_;
  Index ahead_;  // the first row to ask for
  Index rows_[kRowsAtOnce];
  const InputBlock* x_[kInputs];
};

struct Strides {
  Index rows_ahead;
  Index span_scale_bytes;
};

// Four rows times the inputs from `input` on.
template <Format kFormat, int kInputs>
void multiply_tiles(const ProductTask& task, Index row, Index input, Strides strides) {
  const Index groups = task.weights.layout.cols / kScaleGroup;
  const auto stored =
      static_cast<__mmask8>(first_lanes(std::min<Index>(kRowsAtOnce, task.end - row)));
  for (; input + kInputs <= std::ssize(task.outputs); input += kInputs) {
    RowTile<kFormat, kInputs> tile(task, row, input, strides.rows_ahead);
    Index first = 0;
    for (; first + kSpanGroups <= groups; first += kSpanGroups) {
      tile.add_span(first, kSpanGroups, strides.span_scale_bytes);
    }
    if (first < groups) {
      tile.add_span(first, groups - first, strides.span_scale_bytes);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kInputs; ++i) {
      _mm_mask_storeu_ps(task.outputs[input + i] + row, stored, join_rows(tile.sums[i]));
    }
  }
  if constexpr (kInputs > 1) {
    if (input < std::ssize(task.outputs)) {
      multiply_tiles<kFormat, kInputs - 1>(task, row, input, strides);
    }
  }
}

void multiply(const ProductTask& task) {
  const MatrixLayout& layout = task.weights.layout;
  const Strides strides{round_up(ceil_div(kLeastPrefetchBytes, layout.code_stride), kRowsAtOnce),
                        scale_offset(task.weights, kSpanGroups)};
  with_integer_format(layout.format, [&]<Format kFormat>() {
    for (Index row = task.first; row < task.end; row += kRowsAtOnce) {
      multiply_tiles<kFormat, kInputsAtOnce>(task, row, 0, strides);
    }
  });
}

}  // namespace

constinit const ProductKernel kIntegerProduct{.name = "integer_products",
                                              .input_bytes = input_bytes,
                                              .prepare = prepare,
                                              .multiply = multiply,
                                              .most_inputs = kMostInputs};

}  // namespace colibri::cpu::COLIBRI_ISA
