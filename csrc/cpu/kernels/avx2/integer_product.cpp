// Integer products with a few inputs: one pass over the weights as stored, at the speed of memory.
#include "cpu/kernels/avx2/blocks.h"

namespace colibri::cpu::avx2 {
namespace {

// The hardware's own prefetch alone leaves a core short of the memory bandwidth it can have.
constexpr Index kPrefetchBytes = 2048;

struct Sums {
  Floats chains[2] = {};  // two, to hide the latency of an fma
};

template <Format kFormat>
[[gnu::always_inline]] inline void add_block(const std::uint8_t* codes, Floats weight_scales,
                                             const InputBlock& x, Sums& sums) {
  const Floats scales = weight_scales * load(x.scales);
  if constexpr (has_byte_codes(kFormat)) {
    for (int group = 0; group < kBlockGroups; ++group) {
      const __m256i weights = load_bytes(codes + group * 32);
      const __m256i dots =
          multiply_signed(weights, _mm256_abs_epi8(weights), load_bytes(x.codes + group * 32));
      Floats& chain = sums.chains[group % 2];
      chain = fma(widen(dots), _mm256_permutevar8x32_ps(scales, _mm256_set1_epi32(group)), chain);
    }
  } else {
    // A pair of groups fills a vector, one in each half; `halves` has their scales likewise.
    const Floats halves = __builtin_shufflevector(scales, scales, 0, 2, 4, 6, 1, 3, 5, 7);
    Floats blended = widen(load_bytes(x.corrections)) * scales;
    for (int pair = 0; pair < kBlockGroups / 2; ++pair) {
      const auto [even, odd] = unpack_nibbles<kFormat>(load_bytes(codes + pair * 32));
      const __m256i dots =
          _mm256_add_epi16(_mm256_maddubs_epi16(even, load_bytes(x.codes + pair * 64)),
                           _mm256_maddubs_epi16(odd, load_bytes(x.codes + pair * 64 + 32)));
      blended = fma(widen(dots), _mm256_permutevar_ps(halves, _mm256_set1_epi32(pair)), blended);
    }
    sums.chains[0] += blended;
  }
}

template <Format kFormat>
void multiply_rows(const ProductTask& task) {
  constexpr Index kBlockBytes = block_code_bytes(kFormat);
  const MatrixView weights = task.weights;
  const Index whole_blocks = weights.layout.cols / kBlockCols;
  const bool has_short_block = weights.layout.cols % kBlockCols != 0;
  ShortBlock<kFormat> short_block;
  for (Index row = task.first; row < task.end; ++row) {
    if (has_short_block) {
      short_block.fill(weights, row);
    }
    for (Index input = 0; input < std::ssize(task.outputs); ++input) {
      const auto* x = reinterpret_cast<const InputBlock*>(task.input(input));
      const std::uint8_t* codes = weights.codes(row);
      Sums sums;
      for (Index block = 0; block < whole_blocks; ++block, codes += kBlockBytes) {
        for (Index line = 0; line < kBlockBytes; line += 64) {
          __builtin_prefetch(codes + kPrefetchBytes + line);
        }
        add_block<kFormat>(codes, block_scales<kFormat>(weights, row, block), x[block], sums);
      }
      if (has_short_block) {
        add_block<kFormat>(short_block.codes, short_block.scales, x[whole_blocks], sums);
      }
      task.outputs[input][row] = join_lanes(sums.chains[0] + sums.chains[1]);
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
