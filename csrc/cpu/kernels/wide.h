// The widest vector of floats, for loops whose results do not depend on the width.
#pragma once

#include "cpu/kernels/simd.h"

namespace colibri::cpu::COLIBRI_ISA {

#if defined(__AVX512F__)

using Wide = float __attribute__((vector_size(64)));

inline Wide fma(Wide a, Wide b, Wide c) {
  return _mm512_fmadd_ps(a, b, c);
}

#else

using Wide = Floats;

#endif

using WideInts = std::int32_t __attribute__((vector_size(sizeof(Wide))));

inline constexpr Index kWideLanes = sizeof(Wide) / sizeof(float);

template <typename Vector = Wide>
Vector broadcast(float x) {
  return x - Vector{};  // unlike a sum, this keeps the sign of a zero
}

}  // namespace colibri::cpu::COLIBRI_ISA
