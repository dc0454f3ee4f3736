#include "cpu/kernels/avx2/blocks.h"

namespace colibri::cpu::avx2 {
namespace {

// Rounds 32 values to int8, in column order, and returns their scale.
float round_group(const float* x, __m256i& codes) {
  // Magnitudes are compared as bit patterns, so that a NaN wins and reaches the result.
  __m256i largest = _mm256_setzero_si256();
  for (int i = 0; i < kScaleGroup; i += kWidth) {
    largest = _mm256_max_epi32(largest, load_bytes(x + i) & _mm256_set1_epi32(0x7FFFFFFF));
  }
  largest = _mm256_max_epi32(largest, _mm256_permute2x128_si256(largest, largest, 1));
  largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0b01001110));
  largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0b10110001));
  const float scale = as_type<Floats>(largest)[0] * (1.0f / 127);
  const float inverse = scale > 0 ? 1 / scale : 0.0f;

  const auto rounded = [&](int i) { return _mm256_cvtps_epi32(load(x + i * kWidth) * inverse); };
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(rounded(0), rounded(1)),
                                            _mm256_packs_epi32(rounded(2), rounded(3)));
  codes = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  return scale;
}

// Stores a group for 4-bit weights: its even and odd columns apart, and its corrections.
void store_split(__m256i codes, int bias, Index group, InputBlock& block) {
  const __m256i order = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  const __m256i split = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(codes, order), 0b11011000);
  std::int8_t* even = block.codes + group / 2 * 64 + group % 2 * 16;
  store(even, _mm256_castsi256_si128(split));
  store(even + 32, _mm256_extracti128_si256(split, 1));

  const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(static_cast<char>(bias)), split);
  __m128i sums = _mm_add_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
  sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0b01001110));
  sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0b10110001));
  store(block.corrections[group], _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sums)));
}

}  // namespace

Index input_bytes(Index cols) {
  return ceil_div(cols, kBlockCols) * sizeof(InputBlock);
}

void prepare_input(const float* x, const MatrixLayout& weights, std::uint8_t* prepared) {
  auto* blocks = reinterpret_cast<InputBlock*>(prepared);
  if (weights.cols % kBlockCols != 0) {
    blocks[weights.cols / kBlockCols] = {};
  }
  const int bias = code_bias(weights.format);
  const float unit = code_unit(weights.format);
  for (Index index = 0; index < weights.cols / kScaleGroup; ++index) {
    InputBlock& block = blocks[index / kBlockGroups];
    const Index group = index % kBlockGroups;
    __m256i codes;
    block.scales[group] = round_group(x + index * kScaleGroup, codes) * unit;
    if (bias == 0) {
      store(block.codes + group * kScaleGroup, codes);
    } else {
      store_split(codes, bias, group, block);
    }
  }
}

}  // namespace colibri::cpu::avx2
