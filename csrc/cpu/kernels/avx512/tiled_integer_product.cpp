// Integer products with many inputs.
//
// A panel is unpacked so that a vector holds four columns of 16 rows. Four bytes of an input,
// broadcast, then advance 16 rows at once, and no sum crosses lanes.
#include "cpu/kernels/avx512/blocks.h"
#include "cpu/kernels/avx512/panels.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

constexpr int kStrips = kPanelRows / kWideLanes;
constexpr int kSteps = kScaleGroup / 4;
constexpr int kTileInputs = 6;  // whose integer and float sums take 24 of the 32 registers

struct InputGroup {
  std::int32_t words[kSteps];  // of four codes each
  std::int32_t correction;
  float scale;
};

struct PanelGroup {
  __m512i codes[kSteps][kStrips];
  Wide scales[kStrips];
};

// One input's sums for the rows of a panel.
using Sums = Wide[kStrips];

Index input_bytes(Index cols) {
  return cols / kScaleGroup * sizeof(InputGroup);
}

void prepare(const float* x, const MatrixLayout& weights, std::uint8_t* prepared) {
  auto* groups = reinterpret_cast<InputGroup*>(prepared);
  for (Index group = 0; group < weights.cols / kScaleGroup; ++group) {
    const RoundedGroup rounded = round_group(x + group * kScaleGroup, weights.format);
    const __m128i pairs = _mm_hadd_epi32(rounded.corrections, rounded.corrections);
    std::memcpy(groups[group].words, rounded.halves, sizeof(rounded.halves));
    groups[group].correction = _mm_cvtsi128_si32(_mm_hadd_epi32(pairs, pairs));
    groups[group].scale = rounded.scale;
  }
}

// Rows past the task's end repeat its last; their results are dropped.
template <Format kFormat>
void unpack_strip(const ProductTask& task, const Panel& panel, int strip, PanelGroup* unpacked) {
  const auto row_of = [&](int i) {
    return std::min(panel.first_row + strip * kWideLanes + i, task.end - 1);
  };
  Wide scales[kWideLanes];
  for (int i = 0; i < kWideLanes; ++i) {
    scales[i] = span_scales<kFormat>(task.weights, row_of(i), panel.first_group, panel.groups);
  }
  transpose_words(scales);
  for (Index group = 0; group < panel.groups; ++group) {
    unpacked[group].scales[strip] = scales[group];
  }

  constexpr Index kGroupBytes = group_code_bytes(kFormat);
  const std::uint8_t* codes[kWideLanes];
  for (int i = 0; i < kWideLanes; ++i) {
    codes[i] = task.weights.codes(row_of(i)) + panel.first_group * kGroupBytes;
  }
  for (Index done = 0; done < panel.groups; done += kLineBytes / kGroupBytes) {
    __m512i words[kWideLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kWideLanes; ++i) {
      words[i] = load_codes(codes[i] + done * kGroupBytes, (panel.groups - done) * kGroupBytes);
    }
    transpose_words(words);
#pragma GCC unroll 16
    for (int word = 0; word < kWideLanes; ++word) {
      if constexpr (has_byte_codes(kFormat)) {
        unpacked[done + word / kSteps].codes[word % kSteps][strip] = bias_bytes(words[word]);
      } else {
        const WeightBlock block = unpack_nibbles<kFormat>(words[word]);
        unpacked[done + word / 4].codes[word % 4][strip] = block.halves[0];
        unpacked[done + word / 4].codes[4 + word % 4][strip] = block.halves[1];
      }
    }
  }
}

template <int kInputs>
[[gnu::always_inline]] inline void add_group(const PanelGroup& weights,
                                             const InputGroup* const (&x)[kInputs], Index group,
                                             Sums (&sums)[kInputs]) {
  __m512i dots[kInputs][kStrips];
#pragma GCC unroll 8
  for (int i = 0; i < kInputs; ++i) {
    dots[i][0] = dots[i][1] = _mm512_set1_epi32(x[i][group].correction);
  }
#pragma GCC unroll 8
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) {
      const __m512i input = _mm512_set1_epi32(x[i][group].words[step]);
      for (int strip = 0; strip < kStrips; ++strip) {
        dots[i][strip] = _mm512_dpbusd_epi32(dots[i][strip], weights.codes[step][strip], input);
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kInputs; ++i) {
    for (int strip = 0; strip < kStrips; ++strip) {
      const Wide scales = weights.scales[strip] * x[i][group].scale;
      sums[i][strip] = fma(to_floats(dots[i][strip]), scales, sums[i][strip]);
    }
  }
}

// Adds a panel's products with the inputs from `input` on to their totals.
template <int kInputs>
void multiply_tiles(const ProductTask& task, const Panel& panel, const PanelGroup* unpacked,
                    Index input, Sums* totals, PanelPrefetch& next) {
  for (; input + kInputs <= std::ssize(task.outputs); input += kInputs) {
    const InputGroup* x[kInputs];
    Sums sums[kInputs];
#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) {
      x[i] = reinterpret_cast<const InputGroup*>(task.input(input + i)) + panel.first_group;
      for (int strip = 0; strip < kStrips; ++strip) {
        sums[i][strip] = panel.first_group == 0 ? Wide{} : totals[input + i][strip];
      }
    }
    for (Index group = 0; group < panel.groups; ++group) {
      next.step();
      add_group(unpacked[group], x, group, sums);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) {
      for (int strip = 0; strip < kStrips; ++strip) {
        totals[input + i][strip] = sums[i][strip];
      }
    }
  }
  if constexpr (kInputs > 1) {
    multiply_tiles<kInputs - 1>(task, panel, unpacked, input, totals, next);
  }
}

void multiply(const ProductTask& task) {
  const Index inputs = std::ssize(task.outputs);
  Sums* all_totals = task.scratch.get<Sums>(ceil_div(task.end - task.first, kPanelRows) * inputs);
  PanelGroup unpacked[kSpanGroups];
  const PanelOrder order(task, sizeof(InputGroup));
  for (Panel panel = order.first(); order.has(panel); panel = order.after(panel)) {
    with_integer_format(task.weights.layout.format, [&]<Format kFormat>() {
      for (int strip = 0; strip < kStrips; ++strip) {
        unpack_strip<kFormat>(task, panel, strip, unpacked);
      }
    });
    Sums* totals = all_totals + (panel.first_row - task.first) / kPanelRows * inputs;
    PanelPrefetch next(task.weights, order.after(panel));
    multiply_tiles<kTileInputs>(task, panel, unpacked, 0, totals, next);
    next.finish();
    for (Index input = 0; order.ends_rows(panel) && input < inputs; ++input) {
      for (int strip = 0; strip < kStrips; ++strip) {
        store_results(task, input, panel.first_row + strip * kWideLanes, totals[input][strip]);
      }
    }
  }
}

}  // namespace

constinit const ProductKernel kTiledIntegerProduct{.name = "tiled_integer_products",
                                                   .input_bytes = input_bytes,
                                                   .prepare = prepare,
                                                   .multiply = multiply,
                                                   .task_rows = kPanelTaskRows};

}  // namespace colibri::cpu::COLIBRI_ISA
