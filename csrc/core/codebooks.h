// The rows of weights that the indices of the IQ formats, and of format 6, stand for.
#pragma once

#include <cstdint>

namespace colibri {

// A GPU gets these bytes as they are.
struct alignas(16) Codebooks {
  std::uint8_t iq3_xxs[256][4];  // Magnitudes, here and in the next four.
  std::uint8_t iq3_s[512][4];
  std::uint8_t iq2_xxs[256][8];
  std::uint8_t iq2_xs[512][8];
  std::uint8_t iq2_s[1024][8];
  std::uint8_t iq1[2048][8];  // 0, 8 and 16: eight times one more than -1, 0 and 1
};

extern const Codebooks kCodebooks;

}  // namespace colibri
