// The integer formats as signed codes times one scale a group.
#pragma once

#include "core/formats.h"
#include "cpu/kernels/simd.h"

namespace colibri::cpu::COLIBRI_ISA {

// Whether the integer kernels take the format. They read narrow scales a vector at a time.
constexpr bool has_integer_kernels(Format format) {
  const FormatInfo& info = info_of(format);
  const bool integers =
      info.code == CodeType::kInt8 || info.code == CodeType::kInt4 || info.code == CodeType::kE2M1;
  const bool narrow = info.scale == ScaleType::kFloat16 || info.scale == ScaleType::kExponent;
  return integers && (narrow ? info.group == kScaleGroup : info.scale == ScaleType::kFloat32);
}

constexpr bool has_byte_codes(Format format) {
  return info_of(format).code == CodeType::kInt8;
}

constexpr bool has_e2m1_codes(Format format) {
  return info_of(format).code == CodeType::kE2M1;
}

// E2M1's magnitudes, doubled to make them integers: one a nibble, the lowest first.
inline constexpr uint kDoubledMagnitudes = 0xC8643210;

// What a code must be multiplied by, besides the scale, to give the weight.
constexpr float code_unit(Format format) {
  return has_e2m1_codes(format) ? 0.5f : 1.0f;
}

template <Format kFormat>
int code_at(const std::uint8_t* codes, Index col) {
  if constexpr (has_byte_codes(kFormat)) {
    return static_cast<std::int8_t>(codes[col]);
  }
  const int nibble = (codes[col / 2] >> (col % 2 * 4)) & 15;
  if constexpr (has_e2m1_codes(kFormat)) {
    const int magnitude = (kDoubledMagnitudes >> (nibble % 8 * 4)) & 15;
    return nibble >= 8 ? -magnitude : magnitude;
  }
  return nibble - 8;
}

// The eight codes from `col`, which is a multiple of 8.
template <Format kFormat>
Ints codes_at(const std::uint8_t* codes, Index col) {
  if constexpr (has_byte_codes(kFormat)) {
    return load_int8(codes + col);
  }
  const Words word = Words{} + load<uint>(codes + col / 2);
  const Words nibbles = (word >> Words{0, 4, 8, 12, 16, 20, 24, 28}) & 15;
  if constexpr (has_e2m1_codes(kFormat)) {
    const Ints magnitudes = as_type<Ints>((kDoubledMagnitudes >> ((nibbles & 7) << 2)) & 15);
    return as_type<Ints>(nibbles) > 7 ? -magnitudes : magnitudes;
  }
  return as_type<Ints>(nibbles) - 8;
}

template <Format kFormat>
float scale_at(const std::uint8_t* scales, Index group) {
  if constexpr (info_of(kFormat).scale == ScaleType::kExponent) {
    return as_type<float>(uint{scales[group]} << 23);
  } else if constexpr (info_of(kFormat).scale == ScaleType::kFloat16) {
    return half_to_float(load<std::uint16_t>(scales + 2 * group));
  } else {
    return load<float>(scales + 4 * group);
  }
}

// As in format 2.
inline bool has_one_group(const MatrixLayout& layout) {
  return layout.group >= layout.cols;
}

// Which of a row's scales a column takes. A division in 32 bits is the faster one.
inline Index group_of(const MatrixLayout& layout, Index col) {
  return has_one_group(layout) ? 0 : static_cast<uint>(col) / static_cast<uint>(layout.group);
}

// Calls body.operator()<format>(), so that the format is a constant in the body's loops.
template <std::size_t kRow = 0, typename Body>
[[gnu::always_inline]] inline void with_integer_format(Format format, const Body& body) {
  if constexpr (kRow < kFormats.size()) {
    constexpr Format kFormat = kFormats[kRow].format;
    if constexpr (has_integer_kernels(kFormat)) {
      if (format == kFormat) {
        return body.template operator()<kFormat>();
      }
    }
    with_integer_format<kRow + 1>(format, body);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
