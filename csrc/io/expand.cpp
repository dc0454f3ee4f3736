#include "io/expand.h"

#include <algorithm>
#include <array>

namespace colibri::io {
namespace {

// A group of format 5 has the two low bits of every code, and then the third bits.
constexpr Index kGroupCols = 64;
constexpr Index kLowBytes = kGroupCols / 4;
constexpr Index kGroupBytes = kLowBytes + kGroupCols / 8;
constexpr std::uint32_t kEachNibble = 0x11111111;

// For each byte, its fields of kBits at the bottom of a nibble each.
template <int kBits>
constexpr std::array<std::uint32_t, 256> kSpread = [] {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    for (int field = 0; field < 8 / kBits; ++field) {
      table[byte] |= ((byte >> (field * kBits)) & ((1u << kBits) - 1)) << (4 * field);
    }
  }
  return table;
}();

// Widens 64 columns.
template <int kBits>
void widen_group(const std::uint8_t* stored, std::uint8_t* nibbles) {
  constexpr std::uint32_t kOffsetChange = 8 - (1 << (kBits - 1));
  for (Index run = 0; run < kGroupCols / 8; ++run) {
    std::uint32_t word = kSpread<2>[stored[2 * run]] | kSpread<2>[stored[2 * run + 1]] << 16;
    if constexpr (kBits == 3) {
      word |= kSpread<1>[stored[kLowBytes + run]] << 2;
    }
    word += kOffsetChange * kEachNibble;
    std::memcpy(nibbles + run * sizeof(word), &word, sizeof(word));
  }
}

template <int kBits>
void widen_row(const std::uint8_t* stored, Index cols, std::uint8_t* nibbles) {
  for (; cols >= kGroupCols; cols -= kGroupCols) {
    widen_group<kBits>(stored, nibbles);
    stored += kBits * kGroupCols / 8;
    nibbles += kGroupCols / 2;
  }
  if (cols > 0) {
    std::uint8_t padded[kGroupBytes] = {};
    std::uint8_t widened[kGroupCols / 2];
    std::copy_n(stored, narrow_row_bytes(kBits, cols), padded);
    widen_group<kBits>(padded, widened);
    std::copy_n(widened, ceil_div(cols, 2), nibbles);
  }
}

}  // namespace

Index narrow_row_bytes(int bits, Index cols) {
  return bits == 2 ? ceil_div(cols, 4) : kGroupBytes * ceil_div(cols, kGroupCols);
}

void widen_codes(const std::uint8_t* stored, int bits, const MutableMatrixView& target) {
  const Index cols = target.layout.cols;
  const auto widen = bits == 2 ? widen_row<2> : widen_row<3>;
  for (Index row = 0; row < target.layout.rows; ++row) {
    widen(stored + row * narrow_row_bytes(bits, cols), cols, target.codes(row));
  }
}

void repeat_block_scales(const std::uint8_t* stored, const MutableMatrixView& target) {
  const Index row_bytes = target.layout.scale_row_bytes();
  for (Index row = 0; row < target.layout.rows; ++row) {
    std::memcpy(target.scales(row), stored + row / target.layout.group * row_bytes, row_bytes);
  }
}

}  // namespace colibri::io
