// Vectors of eight, and the canonical sums built on them.
//
// This folder is compiled once for each instruction set, with COLIBRI_ISA naming the namespace.
#pragma once

#include <cmath>

#include "core/numbers.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

namespace colibri::cpu::COLIBRI_ISA {

using uint = std::uint32_t;
using ulong = std::uint64_t;
using std::fma;
using std::sqrt;

template <typename To, typename From>
To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

#include "core/elementary.h"

inline constexpr Index kWidth = 8;
using Floats = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));
using Words = std::uint32_t __attribute__((vector_size(32)));

template <typename Vector = Floats>
Vector load(const void* source) {
  Vector value;
  std::memcpy(&value, source, sizeof(value));
  return value;
}

template <typename Vector>
void store(void* target, Vector value) {
  std::memcpy(target, &value, sizeof(value));
}

inline Floats splat(float x) {
  return Floats{x, x, x, x, x, x, x, x};
}

inline Floats to_floats(Ints values) {
  return __builtin_convertvector(values, Floats);
}

#if defined(__AVX2__)

inline Floats fma(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

inline Floats load_f16(const void* source) {
  return _mm256_cvtph_ps(load<__m128i>(source));
}

inline void store_f16(void* target, Floats values) {
  store(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline Floats load_bf16(const void* source) {
  return as_type<Floats>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(source)), 16));
}

inline Ints load_int8(const void* source) {
  return as_type<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(source))));
}

#elif defined(__ARM_NEON)

// NEON's vectors hold four, so one of ours is a pair of registers. These are casts, because GCC
// would carry out a shuffle lane by lane.
inline Floats from_halves(float32x4_t low, float32x4_t high) {
  return as_type<Floats>(float32x4x2_t{{low, high}});
}

inline float32x4_t low_half(Floats v) {
  return as_type<float32x4x2_t>(v).val[0];
}

inline float32x4_t high_half(Floats v) {
  return as_type<float32x4x2_t>(v).val[1];
}

inline Floats fma(Floats a, Floats b, Floats c) {
  return from_halves(vfmaq_f32(low_half(c), low_half(a), low_half(b)),
                     vfmaq_f32(high_half(c), high_half(a), high_half(b)));
}

inline Floats load_f16(const void* source) {
  const auto halves = load<float16x8_t>(source);
  return from_halves(vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves));
}

inline void store_f16(void* target, Floats values) {
  store(target, vcvt_high_f16_f32(vcvt_f16_f32(low_half(values)), high_half(values)));
}

inline Floats load_bf16(const void* source) {
  const auto upper = load<uint16x8_t>(source);
  return from_halves(vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(upper), 16)),
                     vreinterpretq_f32_u32(vshll_high_n_u16(upper, 16)));
}

inline Ints load_int8(const void* source) {
  const int16x8_t shorts = vmovl_s8(load<int8x8_t>(source));
  return as_type<Ints>(int32x4x2_t{{vmovl_s16(vget_low_s16(shorts)), vmovl_high_s16(shorts)}});
}

#else

inline Floats fma(Floats a, Floats b, Floats c) {
  Floats result;
  for (int i = 0; i < kWidth; ++i) {
    result[i] = fma(a[i], b[i], c[i]);
  }
  return result;
}

using Shorts = std::uint16_t __attribute__((vector_size(16)));

inline Floats load_f16(const void* source) {
  const Shorts halves = load<Shorts>(source);
  Floats result;
  for (int i = 0; i < kWidth; ++i) {
    result[i] = half_to_float(halves[i]);
  }
  return result;
}

inline void store_f16(void* target, Floats values) {
  Shorts halves;
  for (int i = 0; i < kWidth; ++i) {
    halves[i] = float_to_half(values[i]);
  }
  store(target, halves);
}

inline Floats load_bf16(const void* source) {
  return as_type<Floats>(__builtin_convertvector(load<Shorts>(source), Words) << 16);
}

inline Ints load_int8(const void* source) {
  using Chars = std::int8_t __attribute__((vector_size(8)));
  return __builtin_convertvector(load<Chars>(source), Ints);
}

#endif

template <typename Vector>
[[gnu::always_inline]] inline void transpose(Vector (&rows)[kWidth]) {
  Vector pairs[kWidth];
  Vector quads[kWidth];
  for (int i = 0; i < kWidth; i += 2) {
    pairs[i] = __builtin_shufflevector(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    pairs[i + 1] = __builtin_shufflevector(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  for (int i = 0; i < kWidth; i += 4) {
    for (int j = 0; j < 2; ++j) {
      const Vector low = pairs[i + j];
      const Vector high = pairs[i + j + 2];
      quads[i + 2 * j] = __builtin_shufflevector(low, high, 0, 1, 8, 9, 4, 5, 12, 13);
      quads[i + 2 * j + 1] = __builtin_shufflevector(low, high, 2, 3, 10, 11, 6, 7, 14, 15);
    }
  }
  for (int i = 0; i < 4; ++i) {
    rows[i] = __builtin_shufflevector(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    rows[i + 4] = __builtin_shufflevector(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// The butterfly across vectors: number i meets i + kCount / 2, and so on down to neighbours.
template <int kCount, typename Vector>
Vector join_vectors(const Vector* partials) {
  if constexpr (kCount == 1) {
    return partials[0];
  } else {
    Vector halved[kCount / 2];
    for (int i = 0; i < kCount / 2; ++i) {
      halved[i] = partials[i] + partials[i + kCount / 2];
    }
    return join_vectors<kCount / 2>(halved);
  }
}

// The butterfly within one vector.
inline float join_lanes(Floats v) {
  return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

// The canonical dot product: element i goes to partial sum i % kPartials.
template <int kPartials>
float canonical_dot(const float* a, const float* b, Index count) {
  constexpr int kVectors = kPartials / kWidth;
  Floats partials[kVectors] = {};
  const Index whole = count / kWidth;
  for (Index i = 0; i < whole; ++i) {
    Floats& partial = partials[i % kVectors];
    partial = fma(load(a + i * kWidth), load(b + i * kWidth), partial);
  }
  Floats& last = partials[whole % kVectors];
  for (Index i = whole * kWidth; i < count; ++i) {
    last[i % kWidth] = fma(a[i], b[i], last[i % kWidth]);
  }
  return join_lanes(join_vectors<kVectors>(partials));
}

// The canonical sum of term(i), for short rows.
template <int kPartials, typename Term>
float canonical_sum(Index count, const Term& term) {
  Floats partials[kPartials / kWidth] = {};
  for (Index i = 0; i < count; ++i) {
    partials[i % kPartials / kWidth][i % kWidth] += term(i);
  }
  return join_lanes(join_vectors<kPartials / kWidth>(partials));
}

// How many partial sums the canonical order keeps for a whole row, and for one head of it.
inline constexpr int kRowPartials = 256;
inline constexpr int kHeadPartials = 32;

}  // namespace colibri::cpu::COLIBRI_ISA
