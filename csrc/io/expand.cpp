#include "io/expand.h"

#include <algorithm>
#include <array>

#include "core/errors.h"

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

// GGUF has columns j and j + 16 in byte j, and we have columns 2j and 2j + 1.
void pair_neighbours(const std::uint8_t* stored, std::uint8_t* held) {
  using Pairs = std::uint16_t __attribute__((vector_size(16)));
  using Bytes = std::uint8_t __attribute__((vector_size(8)));
  Pairs pairs;
  std::memcpy(&pairs, stored, sizeof(pairs));
  const Bytes halves[] = {
      __builtin_convertvector((pairs & 0x0F) | (pairs >> 4 & 0xF0), Bytes),
      __builtin_convertvector((pairs >> 4 & 0x0F) | (pairs >> 8 & 0xF0), Bytes)};
  std::memcpy(held, halves, sizeof(halves));
}

constexpr bool is_split(const FormatInfo& info) {
  return info.format == Format::kQ8 || info.format == Format::kQ4 ||
         info.format == Format::kMxfp4 ||
         (info.code == CodeType::kBlock && info.scale != ScaleType::kNone);
}

// With constant sizes, each copy is a few instructions.
template <std::size_t kRow = 0>
void split_row(Format format, const std::uint8_t* stored, Index cols, std::uint8_t* codes,
               std::uint8_t* scales) {
  if constexpr (kRow < kFormats.size()) {
    constexpr FormatInfo kInfo = kFormats[kRow];
    if constexpr (is_split(kInfo)) {
      constexpr Index kCodeBytes = kInfo.group / kInfo.block_cols * kInfo.block_bytes;
      constexpr Index kScaleBytes = storage_of(kInfo.scale).bytes;
      constexpr bool kLast = kInfo.has(FormatInfo::kScaleLast);
      for (Index i = 0; format == kInfo.format && i < cols / kInfo.group; ++i) {
        const std::uint8_t* block = stored + i * (kCodeBytes + kScaleBytes);
        std::memcpy(scales + i * kScaleBytes, block + (kLast ? kCodeBytes : 0), kScaleBytes);
        if constexpr (kInfo.code == CodeType::kInt4 || kInfo.code == CodeType::kE2M1) {
          pair_neighbours(block + kScaleBytes, codes + i * kCodeBytes);
        } else {
          std::memcpy(codes + i * kCodeBytes, block + (kLast ? 0 : kScaleBytes), kCodeBytes);
        }
      }
    }
    split_row<kRow + 1>(format, stored, cols, codes, scales);
  }
}

}  // namespace

void require_split_blocks(const MatrixLayout& layout) {
  require(is_split(info_of(layout.format)) && layout.cols % layout.group == 0, "matrix",
          "whole GGUF blocks of a format with a plane of scales, got ", layout.cols, " columns of ",
          info_of(layout.format).name);
}

void split_blocks(const std::uint8_t* stored, const MutableMatrixView& target) {
  const MatrixLayout& layout = target.layout;
  const Index row_bytes = layout.code_row_bytes() + layout.scale_row_bytes();
  for (Index row = 0; row < layout.rows; ++row) {
    split_row(layout.format, stored + row * row_bytes, layout.cols, target.codes(row),
              target.scales(row));
  }
}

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
