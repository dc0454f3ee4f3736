// The part of Metal's standard library that reads the same for nvcc and for the emulator.
// Sizes and alignments are Metal's. Inside namespace msl, these names hide CUDA's and libm's.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MSL_INLINE __device__ __forceinline__
#else
#define MSL_INLINE inline __attribute__((always_inline))
#endif

namespace msl {

using schar = std::int8_t;
using uchar = std::uint8_t;
using ushort = std::uint16_t;
using uint = std::uint32_t;
using ulong = std::uint64_t;

enum class mem_flags { mem_device, mem_threadgroup };

template <typename To, typename From>
MSL_INLINE To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Each compiler's own header defines the conversions, and the arithmetic of half2.
struct half {
  half() = default;
  MSL_INLINE explicit half(float value);
  MSL_INLINE operator float() const;

  ushort bits;
};

template <typename T>
struct alignas(2 * sizeof(T)) Vector2 {
  Vector2() = default;
  template <typename U>
  MSL_INLINE explicit Vector2(U all) : x(all), y(all) {}
  template <typename U>
  MSL_INLINE explicit Vector2(Vector2<U> other) : x(other.x), y(other.y) {}
  template <typename X, typename Y>
  MSL_INLINE Vector2(X x, Y y) : x(x), y(y) {}

  T x, y;
};

template <typename T>
struct alignas(4 * sizeof(T)) Vector4 {
  Vector4() = default;
  template <typename U>
  MSL_INLINE explicit Vector4(U all) : x(all), y(all), z(all), w(all) {}
  template <typename X, typename Y, typename Z, typename W>
  MSL_INLINE Vector4(X x, Y y, Z z, W w) : x(x), y(y), z(z), w(w) {}

  T x, y, z, w;
};

using half2 = Vector2<half>;
using float2 = Vector2<float>;
using float4 = Vector4<float>;
using uint2 = Vector2<uint>;
using uint4 = Vector4<uint>;

// Between two vectors, between a vector and a scalar either way round, and as an assignment.
#define MSL_VECTOR_OPERATOR(op, assign_op)                               \
  template <typename T>                                                  \
  MSL_INLINE Vector2<T> operator op(Vector2<T> a, Vector2<T> b) {        \
    return {a.x op b.x, a.y op b.y};                                     \
  }                                                                      \
  template <typename T>                                                  \
  MSL_INLINE Vector4<T> operator op(Vector4<T> a, Vector4<T> b) {        \
    return {a.x op b.x, a.y op b.y, a.z op b.z, a.w op b.w};             \
  }                                                                      \
  template <typename Vector>                                             \
  MSL_INLINE Vector operator op(Vector a, decltype(Vector::x) scalar) {  \
    return a op Vector(scalar);                                          \
  }                                                                      \
  template <typename Vector>                                             \
  MSL_INLINE Vector operator op(decltype(Vector::x) scalar, Vector b) {  \
    return Vector(scalar) op b;                                          \
  }                                                                      \
  template <typename Vector, typename U, typename = decltype(Vector::x)> \
  MSL_INLINE Vector& operator assign_op(Vector& a, U b) {                \
    return a = a op b;                                                   \
  }

MSL_VECTOR_OPERATOR(+, +=)
MSL_VECTOR_OPERATOR(-, -=)
MSL_VECTOR_OPERATOR(*, *=)
#undef MSL_VECTOR_OPERATOR

// Left to the conversion to float, these would skip the rounding to half without a word.
half operator+(half, half) = delete;
half operator-(half, half) = delete;
half operator*(half, half) = delete;
half operator/(half, half) = delete;
half fma(half, half, half) = delete;

MSL_INLINE float fma(float a, float b, float c) {
  return ::fmaf(a, b, c);
}

MSL_INLINE float2 fma(float2 a, float2 b, float2 c) {
  return {fma(a.x, b.x, c.x), fma(a.y, b.y, c.y)};
}

MSL_INLINE float4 fma(float4 a, float4 b, float4 c) {
  return {fma(a.x, b.x, c.x), fma(a.y, b.y, c.y), fma(a.z, b.z, c.z), fma(a.w, b.w, c.w)};
}

MSL_INLINE float sqrt(float x) {
  return ::sqrtf(x);
}

MSL_INLINE float abs(float x) {
  return ::fabsf(x);
}

MSL_INLINE float min(float a, float b) {
  return ::fminf(a, b);
}

MSL_INLINE float max(float a, float b) {
  return ::fmaxf(a, b);
}

MSL_INLINE uint min(uint a, uint b) {
  return a < b ? a : b;
}

MSL_INLINE uint max(uint a, uint b) {
  return a < b ? b : a;
}

}  // namespace msl
