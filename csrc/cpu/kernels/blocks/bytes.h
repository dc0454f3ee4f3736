// The widest vector of bytes, and the few things done with it that differ by instruction set.
#pragma once

#include <array>
#include <utility>

#include "cpu/kernels/wide.h"

namespace colibri::cpu::COLIBRI_ISA::blocks {

#if defined(__AVX512VNNI__)
inline constexpr int kBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kBytes = 32;
#else
inline constexpr int kBytes = 16;
#endif
inline constexpr int kLanes = kBytes / 4;

// Four codes to a lane, since no set can shift single bytes.
using Codes = uint __attribute__((vector_size(kBytes)));
using Longs = ulong __attribute__((vector_size(kBytes)));
using Dots = std::int32_t __attribute__((vector_size(kBytes)));
using Sums = float __attribute__((vector_size(kBytes)));

inline constexpr uint kEachByte = 0x01010101;
inline constexpr ulong kEachOfEight = 0x0101010101010101;

template <typename Vector, typename Lane, std::size_t... kLane>
[[gnu::always_inline]] inline Vector from_lanes(const Lane& lane, std::index_sequence<kLane...>) {
  return Vector{lane(int{kLane})...};
}

// Lane i is lane(i).
template <typename Vector, typename Lane>
[[gnu::always_inline]] inline Vector from_lanes(const Lane& lane) {
  return from_lanes<Vector>(lane, std::make_index_sequence<sizeof(Vector) / sizeof(Vector{}[0])>());
}

inline Sums to_sums(Dots dots) {
  return __builtin_convertvector(dots, Sums);
}

// How large a format's codes get, in the classes for which some set has a faster product.
enum class Range { kNibble, kSevenBits, kByte };

// Each set defines these:
//   range_of(largest)          the class of codes up to `largest`
//   lowering(largest)          0, or 128 if such codes must be made signed for add_dots
//   add_dots<range>(d, w, x)   adds to each lane of d its four codes times its four signed inputs
//   twice<bytes>(first, next)  runs of 16 or 32 bytes, each repeated to fill two runs' room
//   look_up(table, codes)      for codes below 16
//   widened(bytes)             half a vector of bytes, each in 16 bits
//   spread<lanes>(values, i)   values from number i on, each in so many lanes
//   multiply_add(a, b, c)
#if defined(__AVX512VNNI__)

constexpr Range range_of(int) {
  return Range::kByte;
}

constexpr int lowering(int) {
  return 0;
}

template <Range>
Dots add_dots(Dots dots, Codes weights, Codes inputs) {
  return Dots(_mm512_dpbusd_epi32(__m512i(dots), __m512i(weights), __m512i(inputs)));
}

template <int kRun>
Codes twice(const std::uint8_t* first, const std::uint8_t* next) {
  if constexpr (kRun == 32) {
    return Codes(_mm512_broadcast_i64x4(load<__m256i>(first)));
  }
  const __m512i low = _mm512_broadcast_i32x4(load<__m128i>(first));
  return Codes(_mm512_mask_broadcast_i32x4(low, 0xFF00, load<__m128i>(next)));
}

inline Codes look_up(const std::uint8_t (&table)[16], Codes codes) {
  return Codes(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(codes)));
}

inline Codes widened(const std::uint8_t* bytes) {
  return Codes(_mm512_cvtepu8_epi16(load<__m256i>(bytes)));
}

template <int kEach>
[[gnu::always_inline]] inline Sums spread(Floats values, int first) {
  const auto sources = from_lanes<Dots>([&](int lane) { return first + lane / kEach; });
  return _mm512_permutexvar_ps(__m512i(sources), _mm512_castps256_ps512(values));
}

inline Sums multiply_add(Sums a, Sums b, Sums c) {
  return fma(a, b, c);
}

#elif defined(__AVX2__)

// A pair of products is added in 16 bits, which codes of 128 and more would overflow.
constexpr Range range_of(int largest) {
  return largest < 16 ? Range::kNibble : largest < 128 ? Range::kSevenBits : Range::kByte;
}

constexpr int lowering(int largest) {
  return largest < 128 ? 0 : 128;
}

inline Dots widen_pairs(__m256i pairs) {
  return Dots(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

template <Range kRange>
Dots add_dots(Dots dots, Codes weights, Codes inputs) {
  const auto w = __m256i(weights);
  const auto x = __m256i(inputs);
  return dots + widen_pairs(kRange == Range::kByte
                                ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                                : _mm256_maddubs_epi16(w, x));
}

template <int>
Codes twice(const std::uint8_t* first, const std::uint8_t*) {
  return Codes(_mm256_broadcastsi128_si256(load<__m128i>(first)));
}

inline Codes look_up(const std::uint8_t (&table)[16], Codes codes) {
  return Codes(_mm256_shuffle_epi8(__m256i(twice<16>(table, table)), __m256i(codes)));
}

inline Codes widened(const std::uint8_t* bytes) {
  return Codes(_mm256_cvtepu8_epi16(load<__m128i>(bytes)));
}

template <int kEach>
[[gnu::always_inline]] inline Sums spread(Floats values, int first) {
  const auto sources = from_lanes<Dots>([&](int lane) { return first + lane / kEach; });
  return _mm256_permutevar8x32_ps(values, __m256i(sources));
}

inline Sums multiply_add(Sums a, Sums b, Sums c) {
  return fma(a, b, c);
}

#else

constexpr Range range_of(int) {
  return Range::kByte;
}

constexpr int lowering(int largest) {
  return largest < 128 ? 0 : 128;
}

template <int>
Codes twice(const std::uint8_t* first, const std::uint8_t*);  // No run is shorter than a vector.

inline Codes widened(const std::uint8_t* bytes) {
  using Eight = std::uint8_t __attribute__((vector_size(8)));
  using Wider = std::uint16_t __attribute__((vector_size(16)));
  return Codes(__builtin_convertvector(load<Eight>(bytes), Wider));
}

template <int>
[[gnu::always_inline]] inline Sums spread(Floats values, int first) {
  return broadcast<Sums>(values[first]);
}

#if defined(__ARM_FEATURE_DOTPROD)

template <Range>
Dots add_dots(Dots dots, Codes weights, Codes inputs) {
  return Dots(vdotq_s32(int32x4_t(dots), int8x16_t(weights), int8x16_t(inputs)));
}

inline Codes look_up(const std::uint8_t (&table)[16], Codes codes) {
  return Codes(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(codes)));
}

inline Sums multiply_add(Sums a, Sums b, Sums c) {
  return vfmaq_f32(c, a, b);
}

#else

template <Range>
Dots add_dots(Dots dots, Codes weights, Codes inputs) {
  for (int shift = 0; shift < 32; shift += 8) {
    dots += (Dots(weights << shift) >> 24) * (Dots(inputs << shift) >> 24);
  }
  return dots;
}

inline Codes look_up(const std::uint8_t (&table)[16], Codes codes) {
  auto bytes = as_type<std::array<std::uint8_t, kBytes> >(codes);
  for (std::uint8_t& byte : bytes) {
    byte = table[byte];
  }
  return as_type<Codes>(bytes);
}

inline Sums multiply_add(Sums a, Sums b, Sums c) {
  return a * b + c;
}

#endif
#endif

// Of both vectors together.
[[gnu::always_inline]] inline float sum_of_lanes(Sums sums, Floats more) {
#if defined(__AVX512VNNI__)
  more += _mm512_castps512_ps256(sums) + _mm512_extractf32x8_ps(sums, 1);
#elif defined(__AVX2__)
  more += sums;
#endif
#if defined(__AVX2__)
  const __m128 four = _mm256_castps256_ps128(more) + _mm256_extractf128_ps(more, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
#else
  const auto halves = as_type<std::array<Sums, 2> >(more);
  const Sums four = sums + (halves[0] + halves[1]);
  return (four[0] + four[2]) + (four[1] + four[3]);
#endif
}

// Stores the low bytes of 32 numbers.
inline void store_low_bytes(const Words (&numbers)[4], std::int8_t* bytes) {
#if defined(__AVX2__)
  const auto shorts = [&](int i) {
    return _mm256_packs_epi32(__m256i(numbers[i]), __m256i(numbers[i + 1]));
  };
  const auto mixed = Ints(_mm256_packs_epi16(shorts(0), shorts(2)));
  store(bytes, __builtin_shufflevector(mixed, mixed, 0, 4, 1, 5, 2, 6, 3, 7));
#else
  using Eight = std::uint8_t __attribute__((vector_size(8)));
  for (int i = 0; i < 4; ++i) {
    store(bytes + i * kWidth, __builtin_convertvector(numbers[i], Eight));
  }
#endif
}

// Into the second-level cache, which can wait for more lines at once than the first.
inline void ask_for(const std::uint8_t* bytes, Index count) {
  for (Index line = 0; line < count; line += 64) {
    __builtin_prefetch(bytes + line, 0, 2);
  }
  asm volatile("");  // or GCC takes this for a function without effect, and drops its calls
}

}  // namespace colibri::cpu::COLIBRI_ISA::blocks
