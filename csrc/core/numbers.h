// Integer rounding and 16-bit floats.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace colibri {

// Counts, sizes and offsets. Signed, so that differences need no care.
using Index = std::int64_t;

constexpr Index ceil_div(Index value, Index step) {
  return (value + step - 1) / step;
}
constexpr Index round_up(Index value, Index step) {
  return ceil_div(value, step) * step;
}

// Exact, subnormal halves included, also while the processor flushes float32 denormals.
inline float half_to_float(std::uint16_t half) {
  const std::uint32_t sign = static_cast<std::uint32_t>(half & 0x8000) << 16;
  const std::uint32_t magnitude = half & 0x7FFF;
  if (magnitude < 0x0400) {
    const float subnormal = static_cast<float>(magnitude) * 0x1p-24f;
    return sign != 0 ? -subnormal : subnormal;
  }
  const std::uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  return std::bit_cast<float>(sign | ((magnitude << 13) + (rebias << 23)));
}

// Rounds to nearest, ties to even.
inline std::uint16_t float_to_half(float value) {
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  std::uint32_t half;
  if (magnitude > 0x7F800000) {
    half = 0x7E00;
  } else if (magnitude >= std::bit_cast<std::uint32_t>(65520.0f)) {
    half = 0x7C00;
  } else if (magnitude < std::bit_cast<std::uint32_t>(0x1p-14f)) {
    // Next to 0.5 a float's last bit is worth 2^-24, as a subnormal half's is.
    const float rounded = std::bit_cast<float>(magnitude) + 0.5f;
    half = std::bit_cast<std::uint32_t>(rounded) - std::bit_cast<std::uint32_t>(0.5f);
  } else {
    const std::uint32_t odd = (magnitude >> 13) & 1;
    half = (magnitude - ((127 - 15) << 23) + 0x0FFF + odd) >> 13;
  }
  return static_cast<std::uint16_t>(((bits >> 16) & 0x8000) | half);
}

}  // namespace colibri
