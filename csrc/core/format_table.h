// Every weight format, and what the rest of the program needs to know of it. docs/formats.md
// defines the encodings.
//
// A new format takes a row here, and a decoder in each of cpu/kernels/decode.cpp and
// metal/formats.metal. Until it has tuned kernels, its products take the canonical ones.
#pragma once

#include <array>

#include "core/numbers.h"

namespace colibri {

// Numbers below 16 are upstream's.
enum class Format {
  kF32 = 0,
  kInt8Row = 1,
  kInt4Grouped = 4,
  kLattice = 6,
  kMxfp4 = 7,
  kFp8 = 8,
  kBf16 = 16,
  kF16 = 17,
  kQ8 = 18,
  kQ4 = 19,
};

enum class CodeType {
  kFloat,  // the weights themselves
  kInt8,
  kInt4,   // counted from -8, with the even column in the low nibble
  kE2M1,   // 4-bit floats, in the same order
  kE4M3,   // 8-bit floats
  kOther,  // blocks that only the format's decoders can read, which may hold their own scales
};

// What the plane of scales holds for each group.
enum class ScaleType { kNone, kFloat32, kFloat16, kExponent };

struct ScaleStorage {
  Index bytes;
  const char* dtype;  // as NumPy calls it
};

constexpr ScaleStorage storage_of(ScaleType type) {
  switch (type) {
    case ScaleType::kFloat32:
      return {4, "float32"};
    case ScaleType::kFloat16:
      return {2, "float16"};
    case ScaleType::kExponent:
      return {1, "uint8"};
    case ScaleType::kNone:
      break;
  }
  return {0, ""};
}

// Groups that the format leaves to each matrix.
inline constexpr Index kWholeRow = -1;
inline constexpr Index kAnyGroup = -2;

struct FormatInfo {
  enum Trait {
    kRotated = 1,      // an input is rotated before it meets the rows
    kBlockScales = 2,  // a file has one row of scales for every `group` rows; memory, one for each
    kTunedOnGpu = 4,   // the product kernels of metal/ each have a case for it
  };

  constexpr bool has(Trait trait) const { return (traits & trait) != 0; }

  Format format;
  const char* name;  // in Python and in containers
  CodeType code;
  Index block_cols;  // the code width: so many columns take `block_bytes`
  Index block_bytes;
  ScaleType scale;
  Index group;        // columns for one scale
  Index column_step;  // a matrix has a multiple of this many columns
  int traits = 0;
};

// In the order of their numbers.
inline constexpr auto kFormats = [] {
  using enum Format;
  using enum CodeType;
  using enum ScaleType;
  using enum FormatInfo::Trait;
  // clang-format off
  return std::to_array<FormatInfo>({
    // format      name            code    cols bytes scale      group      step traits
    {kF32,         "F32",          kFloat, 1,   4,    kNone,     0,         1,   kTunedOnGpu},
    {kInt8Row,     "INT8_ROW",     kInt8,  1,   1,    kFloat32,  kWholeRow, 1,   kTunedOnGpu},
    {kInt4Grouped, "INT4_GROUPED", kInt4,  2,   1,    kFloat32,  kAnyGroup, 1,   kTunedOnGpu},
    {kLattice,     "LATTICE",      kOther, 256, 98,   kNone,     0,         256, kTunedOnGpu | kRotated},
    {kMxfp4,       "MXFP4",        kE2M1,  2,   1,    kExponent, 32,        1,   kTunedOnGpu},
    {kFp8,         "FP8",          kE4M3,  1,   1,    kFloat32,  128,       1,   kTunedOnGpu | kBlockScales},
    {kBf16,        "BF16",         kFloat, 1,   2,    kNone,     0,         1,   kTunedOnGpu},
    {kF16,         "F16",          kFloat, 1,   2,    kNone,     0,         1,   kTunedOnGpu},
    {kQ8,          "Q8",           kInt8,  1,   1,    kFloat16,  32,        32,  kTunedOnGpu},
    {kQ4,          "Q4",           kInt4,  2,   1,    kFloat16,  32,        32,  kTunedOnGpu},
  });
  // clang-format on
}();

// So that a kernel can afford to ask in a loop.
inline constexpr auto kFormatsByNumber = [] {
  std::array<FormatInfo, static_cast<std::size_t>(kFormats.back().format) + 1> by_number{};
  for (const FormatInfo& info : kFormats) {
    by_number[static_cast<std::size_t>(info.format)] = info;
  }
  return by_number;
}();

constexpr const FormatInfo& info_of(Format format) {
  return kFormatsByNumber[static_cast<std::size_t>(format)];
}

constexpr bool is_float(Format format) {
  return info_of(format).code == CodeType::kFloat;
}

constexpr bool is_rotated(Format format) {
  return info_of(format).has(FormatInfo::kRotated);
}

}  // namespace colibri
