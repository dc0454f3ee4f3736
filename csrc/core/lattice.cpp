#include "core/lattice.h"

#include <algorithm>
#include <cmath>

namespace colibri::lattice {

Index tile_length(Index columns_left) {
  return std::min<Index>(columns_left & -columns_left, 32768);
}

std::vector<float> rotation_factors(Index cols) {
  std::vector<float> factors(cols);
  for (Index start = 0; start < cols; start += tile_length(cols - start)) {
    const Index length = tile_length(cols - start);
    const float magnitude = 1.0f / std::sqrt(static_cast<float>(length));
    std::uint64_t state = 417 + length;  // xorshift64*, eight signs a step
    std::uint64_t signs = 0;
    for (Index i = 0; i < length; ++i) {
      if (i % 8 == 0) {
        state ^= state >> 12;
        state ^= state << 25;
        state ^= state >> 27;
        signs = (state * 0x2545F4914F6CDD1D) >> 56;
      }
      factors[start + i] = ((signs >> (i % 8)) & 1) != 0 ? -magnitude : magnitude;
    }
  }
  return factors;
}

}  // namespace colibri::lattice
