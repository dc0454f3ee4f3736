// 4-bit weights unpack fastest with column 4w + n of a group, which is nibble n of 16-bit word w,
// at place 8n + w. Their inputs are put in the same order.
#include "cpu/kernels/amx/operands.h"

#include <array>

namespace colibri::cpu::amx {
namespace {

using WideShorts = std::uint16_t __attribute__((vector_size(64)));

constexpr WideShorts kPlaces = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

// Rounds to nearest.
__m512i to_bfloat16(Wide first, Wide second) {
  return as_type<__m512i>(_mm512_cvtne2ps_pbh(second, first));
}

// The weight that each nibble stands for. It is there twice, because a look-up heeds five bits.
template <Format kFormat>
__m512i nibble_table(float scale) {
  constexpr Wide kE2M1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  constexpr Wide kOffset = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  const Wide weights = (has_e2m1_codes(kFormat) ? kE2M1 : kOffset) * scale;
  return to_bfloat16(weights, weights);
}

// By scale byte.
const WideShorts* mxfp4_tables() {
  static const auto kTables = [] {
    std::array<WideShorts, 256> tables;
    for (int exponent = 0; exponent < 256; ++exponent) {
      const auto byte = static_cast<std::uint8_t>(exponent);
      const float scale = scale_at<Format::kMxfp4>(&byte, 0);
      tables[exponent] = as_type<WideShorts>(nibble_table<Format::kMxfp4>(scale));
    }
    return tables;
  }();
  return kTables.data();
}

__m512i look_up_nibbles(const std::uint8_t* codes, __m512i table) {
  const __m512i words = _mm512_broadcast_i32x4(load<__m128i>(codes));
  const __m512i nibbles = _mm512_srlv_epi16(words, as_type<__m512i>(kPlaces / 8 * 4));
  return _mm512_permutexvar_epi16(nibbles, table);
}

template <Format kFormat>
__m512i unpack_group(const std::uint8_t* codes, float scale) {
  if constexpr (has_byte_codes(kFormat)) {
    const auto half = [&](Index first) {
      return to_floats(_mm512_cvtepi8_epi32(load<__m128i>(codes + first))) * scale;
    };
    return to_bfloat16(half(0), half(kWideLanes));
  } else {
    return look_up_nibbles(codes, nibble_table<kFormat>(scale));
  }
}

template <Format kFormat>
void unpack_rows(const ProductTask& task, const Panel panel, UnpackedPanel& unpacked) {
  constexpr Index kGroupBytes = group_code_bytes(kFormat);
  const WideShorts* tables = mxfp4_tables();
  for (Index i = 0; i < kPanelRows; ++i) {
    const Index row = std::min(panel.first_row + i, task.end - 1);
    const std::uint8_t* codes = task.weights.codes(row) + panel.first_group * kGroupBytes;
    const auto target = [&](Index group) -> __m512i& {
      return unpacked[group][i / kTileRows].rows[i % kTileRows];
    };
    if constexpr (has_e2m1_codes(kFormat) && info_of(kFormat).scale == ScaleType::kExponent) {
      const std::uint8_t* exponents = task.weights.scales(row) + panel.first_group;
#pragma GCC unroll 4
      for (Index group = 0; group < panel.groups; ++group) {
        const auto table = as_type<__m512i>(tables[exponents[group]]);
        target(group) = look_up_nibbles(codes + group * kGroupBytes, table);
      }
    } else {
      alignas(Wide) float scales[kSpanGroups];
      store(scales, span_scales<kFormat>(task.weights, row, panel.first_group, panel.groups));
#pragma GCC unroll 4
      for (Index group = 0; group < panel.groups; ++group) {
        target(group) = unpack_group<kFormat>(codes + group * kGroupBytes, scales[group]);
      }
    }
  }
}

}  // namespace

void prepare_inputs(std::span<float* const> inputs, const MatrixLayout& weights,
                    std::uint8_t* prepared) {
  constexpr Index kPrefetchCols = 4 * kScaleGroup;
  const WideShorts columns =
      has_byte_codes(weights.format) ? kPlaces : kPlaces % 8 * 4 + kPlaces / 8;
  auto* tile = reinterpret_cast<Tile*>(prepared);
  for (Index col = 0; col < weights.cols; col += kScaleGroup, ++tile) {
    __m512i rows[kTileRows];
    for (Index i = 0; i < kTileRows; ++i) {
      const float* x = inputs[std::min(i, std::ssize(inputs) - 1)] + col;
      prefetch(x + kPrefetchCols);
      prefetch(x + kPrefetchCols + kWideLanes);
      const __m512i rounded = to_bfloat16(load<Wide>(x), load<Wide>(x + kWideLanes));
      rows[i] = _mm512_permutexvar_epi16(as_type<__m512i>(columns), rounded);
    }
    transpose_words(rows);
    std::memcpy(tile->rows, rows, sizeof(rows));
  }
}

void unpack_panel(const ProductTask& task, const Panel& panel, UnpackedPanel& unpacked) {
  with_integer_format(task.weights.layout.format,
                      [&]<Format kFormat>() { unpack_rows<kFormat>(task, panel, unpacked); });
}

}  // namespace colibri::cpu::amx
