// Metal's matrices of 8 by 8. A kernel cannot see their elements, so lane 0 keeps all of them.
#pragma once

namespace msl {

using ulong2 = Vector2<ulong>;

template <typename T>
struct SimdgroupMatrix {
  float values[8][8];
};

using simdgroup_half8x8 = SimdgroupMatrix<half>;
using simdgroup_float8x8 = SimdgroupMatrix<float>;

// Returns whether this lane does the work.
inline bool meet_at(const void* address, emulator::CallSite site) {
  emulator::require_uniform(reinterpret_cast<std::uintptr_t>(address), site);
  return emulator::current_lane() == 0;
}

inline ulong element_index(uint row, uint col, ulong stride, ulong2 origin, bool transpose) {
  return (origin.y + (transpose ? col : row)) * stride + origin.x + (transpose ? row : col);
}

template <typename T, int kCols, int kRows>
SimdgroupMatrix<T> make_filled_simdgroup_matrix(T value) {
  static_assert(kCols == 8 && kRows == 8);
  SimdgroupMatrix<T> matrix;
  for (uint i = 0; i < 64; ++i) {
    matrix.values[i / 8][i % 8] = value;
  }
  return matrix;
}

template <typename T>
__attribute__((noinline)) void simdgroup_load(SimdgroupMatrix<T>& matrix, const T* source,
                                              ulong stride, ulong2 origin, bool transpose,
                                              emulator::CallSite site = caller()) {
  if (meet_at(source, site)) {
    for (uint i = 0; i < 64; ++i) {
      matrix.values[i / 8][i % 8] = source[element_index(i / 8, i % 8, stride, origin, transpose)];
    }
  }
}

__attribute__((noinline)) inline void simdgroup_store(const simdgroup_float8x8& matrix,
                                                      float* target, ulong stride, ulong2 origin,
                                                      bool transpose,
                                                      emulator::CallSite site = caller()) {
  if (meet_at(target, site)) {
    for (uint i = 0; i < 64; ++i) {
      target[element_index(i / 8, i % 8, stride, origin, transpose)] = matrix.values[i / 8][i % 8];
    }
  }
}

template <typename T>
__attribute__((noinline)) simdgroup_float8x8 multiplied(const SimdgroupMatrix<T>& a,
                                                        const SimdgroupMatrix<T>& b,
                                                        simdgroup_float8x8 sums) {
  for (uint row = 0; row < 8; ++row) {
    for (uint inner = 0; inner < 8; ++inner) {
      for (uint col = 0; col < 8; ++col) {
        sums.values[row][col] += a.values[row][inner] * b.values[inner][col];
      }
    }
  }
  return sums;
}

inline void simdgroup_multiply_accumulate(simdgroup_float8x8& result, const simdgroup_half8x8& a,
                                          const simdgroup_half8x8& b, const simdgroup_float8x8& c) {
  if (emulator::current_lane() == 0) {
    result = multiplied(a, b, c);
  }
}

inline void simdgroup_multiply(simdgroup_float8x8& result, const simdgroup_float8x8& a,
                               const simdgroup_float8x8& b) {
  if (emulator::current_lane() == 0) {
    result = multiplied(a, b, {});
  }
}

}  // namespace msl
