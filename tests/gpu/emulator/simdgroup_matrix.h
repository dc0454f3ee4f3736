// Metal's matrices of 8 by 8. Lane 0 keeps all the elements of one that is loaded or filled, which
// is fastest. One whose elements a kernel sets is spread over the lanes, as on an Apple GPU.
#pragma once

#include <stdlib.h>

namespace msl {

using ulong2 = Vector2<ulong>;

template <typename T>
struct SimdgroupMatrix {
  T* thread_elements() {
    is_spread = true;
    return own;
  }

  float values[8][8];
  T own[2];
  bool is_spread = false;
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

// The places are those of `get_coord` in MLX's steel/gemm/mma.h: for each lane, its row and the
// first of its two columns.
inline constexpr uchar kLaneRows[32] = {0, 0, 1, 1, 2, 2, 3, 3, 0, 0, 1, 1, 2, 2, 3, 3,
                                        4, 4, 5, 5, 6, 6, 7, 7, 4, 4, 5, 5, 6, 6, 7, 7};
inline constexpr uchar kLaneColumns[32] = {0, 2, 0, 2, 0, 2, 0, 2, 4, 6, 4, 6, 4, 6, 4, 6,
                                           0, 2, 0, 2, 0, 2, 0, 2, 4, 6, 4, 6, 4, 6, 4, 6};

// Each lane leaves its elements where all can see them, and then works out its own two sums.
__attribute__((noinline)) inline void multiply_spread(const half* a, const half* b, float* sums,
                                                      emulator::CallSite site) {
  static float operands[2][2][8][8];  // one round's are still read while the next's are written
  const uint lane = emulator::current_lane();
  const uint row = kLaneRows[lane];
  const uint col = kLaneColumns[lane];
  auto& [left, right] = operands[emulator::current_round() % 2];
  for (uint i = 0; i < 2; ++i) {
    left[row][col + i] = a[i];
    right[row][col + i] = b[i];
  }
  emulator::shuffle(0, lane, site);
  for (uint inner = 0; inner < 8; ++inner) {
    sums[0] += left[row][inner] * right[inner][col];
    sums[1] += left[row][inner] * right[inner][col + 1];
  }
}

MSL_INLINE void simdgroup_multiply_accumulate(simdgroup_float8x8& result,
                                              const simdgroup_half8x8& a,
                                              const simdgroup_half8x8& b,
                                              const simdgroup_float8x8& c,
                                              emulator::CallSite site = caller()) {
  if (a.is_spread != b.is_spread || a.is_spread != c.is_spread) {
    abort();  // not modelled
  }
  if (a.is_spread) {
    float sums[2] = {c.own[0], c.own[1]};
    multiply_spread(a.own, b.own, sums, site);
    memcpy(result.thread_elements(), sums, sizeof(sums));
  } else if (emulator::current_lane() == 0) {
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
