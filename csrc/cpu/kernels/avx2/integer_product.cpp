// Integer products with a few inputs: one pass over the weights as stored, at the speed of memory.
#include "cpu/kernels/avx2/blocks.h"

namespace colibri::cpu::avx2 {
namespace {

// The hardware's own prefetch alone leaves a core short of the memory bandwidth it can have.
constexpr Index kPrefetchBytes = 2048;

constexpr int kInputsAtOnce = 4;  // which share the unpacking, and have the bits of one alone

struct Sums {
  Floats chains[2] = {};  // two, to hide the latency of an fma
};

template <int kInputs>
[[gnu::always_inline]] inline void add_byte_block(const std::uint8_t* codes, Floats weight_scales,
                                                  const InputBlock* const (&x)[kInputs],
                                                  Sums (&sums)[kInputs]) {
  alignas(32) float scales[kInputs][kBlockGroups];
  for (int i = 0; i < kInputs; ++i) {
    store(scales[i], weight_scales * load(x[i]->scales));
  }
  asm("" : "+m"(scales));  // A broadcast from memory needs no arithmetic unit; a shuffle would.
#pragma GCC unroll 8
  for (int group = 0; group < kBlockGroups; ++group) {
    const __m256i weights = load_bytes(codes + group * 32);
    const __m256i magnitudes = _mm256_abs_epi8(weights);
#pragma GCC unroll 4
    for (int i = 0; i < kInputs; ++i) {
      const __m256i dots =
          multiply_signed(weights, magnitudes, load_bytes(x[i]->codes + group * 32));
      Floats& chain = sums[i].chains[group % 2];
      chain = fma(widen(dots), _mm256_broadcast_ss(&scales[i][group]), chain);
    }
  }
}

template <Format kFormat, int kInputs>
[[gnu::always_inline]] inline void add_nibble_block(const std::uint8_t* codes, Floats weight_scales,
                                                    const InputBlock* const (&x)[kInputs],
                                                    Sums (&sums)[kInputs]) {
  BiasedCodes pairs[kBlockGroups / 2];
#pragma GCC unroll 4
  for (int pair = 0; pair < kBlockGroups / 2; ++pair) {
    pairs[pair] = unpack_nibbles<kFormat>(load_bytes(codes + pair * 32));
  }
#pragma GCC unroll 4
  for (int i = 0; i < kInputs; ++i) {
    const Floats scales = weight_scales * load(x[i]->scales);
    // A pair of groups fills a vector, one in each half; `halves` has their scales likewise.
    const Floats halves = __builtin_shufflevector(scales, scales, 0, 2, 4, 6, 1, 3, 5, 7);
    Floats blended = widen(load_bytes(x[i]->corrections)) * scales;
#pragma GCC unroll 4
    for (int pair = 0; pair < kBlockGroups / 2; ++pair) {
      const std::int8_t* inputs = x[i]->codes + pair * 64;
      const __m256i dots =
          _mm256_add_epi16(_mm256_maddubs_epi16(pairs[pair].even, load_bytes(inputs)),
                           _mm256_maddubs_epi16(pairs[pair].odd, load_bytes(inputs + 32)));
      blended = fma(widen(dots), _mm256_permutevar_ps(halves, _mm256_set1_epi32(pair)), blended);
    }
    sums[i].chains[0] += blended;
  }
}

// Moves each input on to its next block.
template <Format kFormat, int kInputs>
[[gnu::always_inline]] inline void add_block(const std::uint8_t* codes, Floats weight_scales,
                                             const InputBlock* (&x)[kInputs],
                                             Sums (&sums)[kInputs]) {
  if constexpr (has_byte_codes(kFormat)) {
    add_byte_block(codes, weight_scales, x, sums);
  } else {
    add_nibble_block<kFormat>(codes, weight_scales, x, sums);
  }
  for (const InputBlock*& block : x) {
    ++block;
  }
}

// The task's rows times the inputs from `input` on.
template <Format kFormat, int kInputs = kInputsAtOnce>
void multiply_rows(const ProductTask& task, Index input = 0) {
  constexpr Index kBlockBytes = block_code_bytes(kFormat);
  const MatrixView weights = task.weights;
  const Index whole_blocks = weights.layout.cols / kBlockCols;
  const bool has_short_block = weights.layout.cols % kBlockCols != 0;
  ShortBlock<kFormat> short_block;
  for (; input + kInputs <= std::ssize(task.outputs); input += kInputs) {
    for (Index row = task.first; row < task.end; ++row) {
      const InputBlock* x[kInputs];
      for (int i = 0; i < kInputs; ++i) {
        x[i] = reinterpret_cast<const InputBlock*>(task.input(input + i));
      }
      if (has_short_block) {
        short_block.fill(weights, row);
      }
      const std::uint8_t* codes = weights.codes(row);
      Sums sums[kInputs];
      for (Index block = 0; block < whole_blocks; ++block, codes += kBlockBytes) {
        for (Index line = 0; line < kBlockBytes; line += 64) {
          __builtin_prefetch(codes + kPrefetchBytes + line);
        }
        add_block<kFormat>(codes, block_scales<kFormat>(weights, row, block), x, sums);
      }
      if (has_short_block) {
        add_block<kFormat>(short_block.codes, short_block.scales, x, sums);
      }
#pragma GCC unroll 4
      for (int i = 0; i < kInputs; ++i) {
        task.outputs[input + i][row] = join_lanes(sums[i].chains[0] + sums[i].chains[1]);
      }
    }
  }
  if constexpr (kInputs > 1) {
    if (input < std::ssize(task.outputs)) {
      multiply_rows<kFormat, kInputs - 1>(task, input);
    }
  }
}

void multiply(const ProductTask& task) {
  with_integer_format(task.weights.layout.format,
                      [&]<Format kFormat>() { multiply_rows<kFormat>(task); });
}

}  // namespace

constinit const ProductKernel kIntegerProduct{"integer_products", input_bytes, prepare_input,
                                              multiply};

}  // namespace colibri::cpu::avx2
