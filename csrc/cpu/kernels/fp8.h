// FP8 codes as floats, by way of halves, which processors widen in one instruction.
#pragma once

#include <array>

#include "core/formats.h"
#include "cpu/kernels/wide.h"

namespace colibri::cpu::COLIBRI_ISA {

// A half's exponent has a bias of 15 and a code's has 7, so a code is read as its value over this.
inline constexpr float kFp8Unit = 256.0f;
inline constexpr Index kFp8Run = 2 * kWideLanes;
inline constexpr Index kFp8Block = info_of(Format::kFp8).group;

// `codes` are sign-extended to 16 bits, so the shift leaves a copy of the sign in the exponent's
// top bit. The XOR clears it, except in a NaN, whose seven ones carry into it and make a half's
// NaN.
template <typename Halves, typename Codes>
Halves fp8_to_halves(Codes codes) {
  const Halves shifted = as_type<Halves>(codes) << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

// The values of kFp8Run codes, over kFp8Unit.
[[gnu::always_inline]] inline std::array<Wide, 2> load_fp8(const std::uint8_t* codes) {
#if defined(__AVX512F__)
  using Halves = std::uint16_t __attribute__((vector_size(32)));
  const auto sixteen = [](const std::uint8_t* source) -> Wide {
    const auto halves = fp8_to_halves<Halves>(_mm256_cvtepi8_epi16(load<__m128i>(source)));
    return _mm512_maskz_cvtph_ps(0xFFFF, as_type<__m256i>(halves));
  };
  return {sixteen(codes), sixteen(codes + kWideLanes)};
#elif defined(__AVX2__)
  using Halves = std::uint16_t __attribute__((vector_size(32)));
  const auto halves =
      as_type<__m256i>(fp8_to_halves<Halves>(_mm256_cvtepi8_epi16(load<__m128i>(codes))));
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
#elif defined(__ARM_NEON)
  const auto bytes = load<int8x16_t>(codes);
  const auto low = fp8_to_halves<uint16x8_t>(vmovl_s8(vget_low_s8(bytes)));
  const auto high = fp8_to_halves<uint16x8_t>(vmovl_high_s8(bytes));
  return {load_f16(&low), load_f16(&high)};
#else
  const auto eight = [](const std::uint8_t* source) {
    const auto halves = fp8_to_halves<Shorts>(__builtin_convertvector(load_int8(source), Shorts));
    return load_f16(&halves);
  };
  return {eight(codes), eight(codes + kWideLanes)};
#endif
}

}  // namespace colibri::cpu::COLIBRI_ISA
