// Integer products with many inputs.
//
// Sixteen weight rows are unpacked into a panel in which a vector holds four columns of eight rows.
// Four bytes of an input, broadcast, then advance eight rows at once, and no sum crosses lanes.
#include "cpu/kernels/avx2/blocks.h"

namespace colibri::cpu::avx2 {
namespace {

constexpr int kStrips = kTaskRowStep / kWidth;  // of eight weight rows each
constexpr int kSteps = kScaleGroup / 4;
constexpr int kTileInputs = 4;

struct PanelGroup {
  __m256i codes[kSteps][kStrips];
  Floats scales[kStrips];
};

// Where the four input codes lie that meet a panel's step.
template <bool kByteCodes>
constexpr Index input_offset(Index group, int step) {
  if (kByteCodes) {
    return group * kScaleGroup + step * 4;
  }
  return group / 2 * 64 + group % 2 * 16 + step % 2 * 32 + step / 2 * 4;
}

// One block of eight weight rows, into one strip of eight panel groups.
template <Format kFormat>
void pack_block(const std::uint8_t* const (&codes)[kWidth], Floats (&scales)[kWidth], int strip,
                PanelGroup* groups) {
  transpose(scales);
  for (int group = 0; group < kBlockGroups; ++group) {
    groups[group].scales[strip] = scales[group];
  }
  for (int part = 0; part < block_code_bytes(kFormat) / 32; ++part) {
    Floats words[kWidth];
    for (int row = 0; row < kWidth; ++row) {
      words[row] = load(codes[row] + part * 32);
    }
    transpose(words);
    for (int word = 0; word < kWidth; ++word) {
      const auto packed = as_type<__m256i>(words[word]);
      if constexpr (has_byte_codes(kFormat)) {
        groups[part].codes[word][strip] = packed;
      } else {
        const auto [even, odd] = unpack_nibbles<kFormat>(packed);
        PanelGroup& group = groups[2 * part + word / 4];
        group.codes[word % 4 * 2][strip] = even;
        group.codes[word % 4 * 2 + 1][strip] = odd;
      }
    }
  }
}

// Rows past the task's end repeat its last; their results are dropped.
template <Format kFormat>
void pack_panel(const ProductTask& task, Index first_row, PanelGroup* panel) {
  const MatrixView& weights = task.weights;
  for (int strip = 0; strip < kStrips; ++strip) {
    const auto row_of = [&](int i) {
      return std::min(first_row + strip * kWidth + i, task.end - 1);
    };
    const std::uint8_t* codes[kWidth];
    Floats scales[kWidth];
    const Index whole_blocks = weights.layout.cols / kBlockCols;
    for (Index block = 0; block < whole_blocks; ++block) {
      for (int i = 0; i < kWidth; ++i) {
        codes[i] = weights.codes(row_of(i)) + block * block_code_bytes(kFormat);
        scales[i] = block_scales<kFormat>(weights, row_of(i), block);
      }
      pack_block<kFormat>(codes, scales, strip, panel + block * kBlockGroups);
    }
    if (weights.layout.cols % kBlockCols != 0) {
      ShortBlock<kFormat> short_blocks[kWidth];
      for (int i = 0; i < kWidth; ++i) {
        short_blocks[i].fill(weights, row_of(i));
        codes[i] = short_blocks[i].codes;
        scales[i] = short_blocks[i].scales;
      }
      pack_block<kFormat>(codes, scales, strip, panel + whole_blocks * kBlockGroups);
    }
  }
}

__m256i broadcast_word(const void* source) {
  return _mm256_set1_epi32(load<std::int32_t>(source));
}

// Stops the compiler from regrouping a chain of integer sums, which would run it out of registers.
void keep_in_register(__m256i& value) {
  asm("" : "+x"(value));
}

// Adds one group's products to sums[input][strip].
template <bool kByteCodes, int kInputs>
[[gnu::always_inline]] inline void add_group(const PanelGroup& weights,
                                             const InputBlock* const (&x)[kInputs], Index group,
                                             Floats (&sums)[kInputs][kStrips]) {
  // With 4-bit codes these are 16-bit sums. They may wrap on the way, but 16 products of a code and
  // an input end within 16 * 12 * 127, which fits.
  __m256i dots[kInputs][kStrips];
  for (int i = 0; i < kInputs; ++i) {
    for (int strip = 0; strip < kStrips; ++strip) {
      dots[i][strip] =
          kByteCodes ? _mm256_setzero_si256() : broadcast_word(x[i]->corrections[group]);
    }
  }
#pragma GCC unroll 8
  for (int step = 0; step < kSteps; ++step) {
    for (int i = 0; i < kInputs; ++i) {
      const __m256i input = broadcast_word(x[i]->codes + input_offset<kByteCodes>(group, step));
      for (int strip = 0; strip < kStrips; ++strip) {
        const __m256i codes = weights.codes[step][strip];
        __m256i& dot = dots[i][strip];
        if constexpr (kByteCodes) {
          const __m256i pairs = multiply_signed(codes, _mm256_abs_epi8(codes), input);
          dot = _mm256_add_epi32(dot, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        } else {
          dot = _mm256_add_epi16(dot, _mm256_maddubs_epi16(codes, input));
        }
        keep_in_register(dot);
      }
    }
  }
  for (int i = 0; i < kInputs; ++i) {
    for (int strip = 0; strip < kStrips; ++strip) {
      const Floats dot =
          kByteCodes ? to_floats(as_type<Ints>(dots[i][strip])) : widen(dots[i][strip]);
      sums[i][strip] = fma(dot, weights.scales[strip] * x[i]->scales[group], sums[i][strip]);
    }
  }
}

template <bool kByteCodes, int kInputs>
void multiply_tile(const ProductTask& task, const PanelGroup* panel, Index first_row, Index input) {
  const InputBlock* x[kInputs];
  for (int i = 0; i < kInputs; ++i) {
    x[i] = reinterpret_cast<const InputBlock*>(task.input(input + i));
  }
  Floats sums[kInputs][kStrips] = {};
  // The first tile asks for the next panel's weights, so that the wait hides behind its arithmetic.
  constexpr Index kGroupBytes = kTaskRowStep * (kByteCodes ? kScaleGroup : kScaleGroup / 2);
  const std::uint8_t* following = task.weights.codes(first_row + kTaskRowStep);
  for (Index left = task.weights.layout.cols / kScaleGroup; left > 0; left -= kBlockGroups) {
    for (Index group = 0; group < std::min(left, kBlockGroups); ++group) {
      for (Index line = 0; input == 0 && line < kGroupBytes; line += 64, following += 64) {
        __builtin_prefetch(following, 0, 2);
      }
      add_group<kByteCodes>(*panel++, x, group, sums);
    }
    for (const InputBlock*& block : x) {
      ++block;
    }
  }
  const Index rows = std::min(kTaskRowStep, task.end - first_row);
  for (int i = 0; i < kInputs; ++i) {
    float* out = task.outputs[input + i] + first_row;
    if (rows == kTaskRowStep) {
      std::memcpy(out, sums[i], sizeof(sums[i]));
    } else {
      std::memcpy(out, sums[i], rows * sizeof(float));
    }
  }
}

template <Format kFormat>
void multiply_panels(const ProductTask& task) {
  constexpr bool kByteCodes = has_byte_codes(kFormat);
  const Index inputs = std::ssize(task.outputs);
  const Index blocks = ceil_div(task.weights.layout.cols, kBlockCols);
  PanelGroup* panel = task.scratch.get<PanelGroup>(blocks * kBlockGroups);
  for (Index first_row = task.first; first_row < task.end; first_row += kTaskRowStep) {
    pack_panel<kFormat>(task, first_row, panel);
    Index input = 0;
    for (; input + kTileInputs <= inputs; input += kTileInputs) {
      multiply_tile<kByteCodes, kTileInputs>(task, panel, first_row, input);
    }
    if (input + 2 <= inputs) {
      multiply_tile<kByteCodes, 2>(task, panel, first_row, input);
      input += 2;
    }
    if (input < inputs) {
      multiply_tile<kByteCodes, 1>(task, panel, first_row, input);
    }
  }
}

void multiply(const ProductTask& task) {
  with_integer_format(task.weights.layout.format,
                      [&]<Format kFormat>() { multiply_panels<kFormat>(task); });
}

}  // namespace

constinit const ProductKernel kTiledIntegerProduct{"tiled_integer_products", input_bytes,
                                                   prepare_input, multiply};

}  // namespace colibri::cpu::avx2
