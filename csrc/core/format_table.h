// Every weight format, and what the rest of the program needs to know of it. docs/formats.md
// defines the encodings.
//
// A new format takes a row here, and a decoder for the CPU and for the GPU. docs/extending.md says
// where. Until it has tuned kernels, its products take the canonical ones.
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
  // GGUF's blocks. Its Q8_0, Q4_0 and MXFP4 are held as kQ8, kQ4 and kMxfp4.
  kQ4_1 = 20,
  kQ5_0 = 21,
  kQ5_1 = 22,
  kIq4Nl = 23,
  kQ2K = 24,
  kQ3K = 25,
  kQ4K = 26,
  kQ5K = 27,
  kQ6K = 28,
  kIq4Xs = 29,
  kIq1S = 30,
  kIq1M = 31,
  kIq2Xxs = 32,
  kIq2Xs = 33,
  kIq2S = 34,
  kIq3Xxs = 35,
  kIq3S = 36,
  // MLX's, by the bits of a code and the type of the scales and biases.
  kAffine2Bf16 = 40,
  kAffine2F16 = 41,
  kAffine2F32 = 42,
  kAffine3Bf16 = 43,
  kAffine3F16 = 44,
  kAffine3F32 = 45,
  kAffine4Bf16 = 46,
  kAffine4F16 = 47,
  kAffine4F32 = 48,
  kAffine5Bf16 = 49,
  kAffine5F16 = 50,
  kAffine5F32 = 51,
  kAffine6Bf16 = 52,
  kAffine6F16 = 53,
  kAffine6F32 = 54,
  kAffine8Bf16 = 55,
  kAffine8F16 = 56,
  kAffine8F32 = 57,
};

enum class CodeType {
  kFloat,  // the weights themselves
  kInt8,
  kInt4,    // counted from -8, with the even column in the low nibble
  kE2M1,    // 4-bit floats, in the same order
  kE4M3,    // 8-bit floats
  kBlock,   // a block of GGUF. If its size is no multiple of 4, its scale is moved to the plane
  kAffine,  // unsigned, in one little-endian stream of `block_bytes` bits each; with biases
  kOther,   // blocks that only the format's decoders can read, which may hold their own scales
};

// What the plane of scales holds for each group.
enum class ScaleType { kNone, kFloat32, kFloat16, kBfloat16, kExponent };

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
    case ScaleType::kBfloat16:
      return {2, "uint16"};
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
    kScaleLast = 8,    // in a GGUF file, a block's scale follows its codes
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
    {kQ4_1,        "Q4_1",         kBlock, 32,  20,   kNone,     0,         32},
    {kQ5_0,        "Q5_0",         kBlock, 32,  20,   kFloat16,  32,        32},
    {kQ5_1,        "Q5_1",         kBlock, 32,  24,   kNone,     0,         32},
    {kIq4Nl,       "IQ4_NL",       kBlock, 32,  16,   kFloat16,  32,        32},
    {kQ2K,         "Q2_K",         kBlock, 256, 84,   kNone,     0,         256},
    {kQ3K,         "Q3_K",         kBlock, 256, 108,  kFloat16,  256,       256, kScaleLast},
    {kQ4K,         "Q4_K",         kBlock, 256, 144,  kNone,     0,         256, kTunedOnGpu},
    {kQ5K,         "Q5_K",         kBlock, 256, 176,  kNone,     0,         256, kTunedOnGpu},
    {kQ6K,         "Q6_K",         kBlock, 256, 208,  kFloat16,  256,       256, kTunedOnGpu | kScaleLast},
    {kIq4Xs,       "IQ4_XS",       kBlock, 256, 136,  kNone,     0,         256, kTunedOnGpu},
    {kIq1S,        "IQ1_S",        kBlock, 256, 48,   kFloat16,  256,       256},
    {kIq1M,        "IQ1_M",        kBlock, 256, 56,   kNone,     0,         256},
    {kIq2Xxs,      "IQ2_XXS",      kBlock, 256, 64,   kFloat16,  256,       256},
    {kIq2Xs,       "IQ2_XS",       kBlock, 256, 72,   kFloat16,  256,       256},
    {kIq2S,        "IQ2_S",        kBlock, 256, 80,   kFloat16,  256,       256},
    {kIq3Xxs,      "IQ3_XXS",      kBlock, 256, 96,   kFloat16,  256,       256},
    {kIq3S,        "IQ3_S",        kBlock, 256, 108,  kFloat16,  256,       256},
    {kAffine2Bf16, "AFFINE2_BF16", kAffine, 8,   2,    kBfloat16, kAnyGroup, 32},
    {kAffine2F16,  "AFFINE2_F16",  kAffine, 8,   2,    kFloat16,  kAnyGroup, 32},
    {kAffine2F32,  "AFFINE2_F32",  kAffine, 8,   2,    kFloat32,  kAnyGroup, 32},
    {kAffine3Bf16, "AFFINE3_BF16", kAffine, 8,   3,    kBfloat16, kAnyGroup, 32},
    {kAffine3F16,  "AFFINE3_F16",  kAffine, 8,   3,    kFloat16,  kAnyGroup, 32},
    {kAffine3F32,  "AFFINE3_F32",  kAffine, 8,   3,    kFloat32,  kAnyGroup, 32},
    {kAffine4Bf16, "AFFINE4_BF16", kAffine, 8,   4,    kBfloat16, kAnyGroup, 32,  kTunedOnGpu},
    {kAffine4F16,  "AFFINE4_F16",  kAffine, 8,   4,    kFloat16,  kAnyGroup, 32,  kTunedOnGpu},
    {kAffine4F32,  "AFFINE4_F32",  kAffine, 8,   4,    kFloat32,  kAnyGroup, 32},
    {kAffine5Bf16, "AFFINE5_BF16", kAffine, 8,   5,    kBfloat16, kAnyGroup, 32},
    {kAffine5F16,  "AFFINE5_F16",  kAffine, 8,   5,    kFloat16,  kAnyGroup, 32},
    {kAffine5F32,  "AFFINE5_F32",  kAffine, 8,   5,    kFloat32,  kAnyGroup, 32},
    {kAffine6Bf16, "AFFINE6_BF16", kAffine, 8,   6,    kBfloat16, kAnyGroup, 32},
    {kAffine6F16,  "AFFINE6_F16",  kAffine, 8,   6,    kFloat16,  kAnyGroup, 32},
    {kAffine6F32,  "AFFINE6_F32",  kAffine, 8,   6,    kFloat32,  kAnyGroup, 32},
    {kAffine8Bf16, "AFFINE8_BF16", kAffine, 8,   8,    kBfloat16, kAnyGroup, 32,  kTunedOnGpu},
    {kAffine8F16,  "AFFINE8_F16",  kAffine, 8,   8,    kFloat16,  kAnyGroup, 32,  kTunedOnGpu},
    {kAffine8F32,  "AFFINE8_F32",  kAffine, 8,   8,    kFloat32,  kAnyGroup, 32},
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

constexpr bool has_biases(Format format) {
  return info_of(format).code == CodeType::kAffine;
}

// Whether the kernels read it through cpu/kernels/blocks.
constexpr bool is_in_blocks(Format format) {
  return info_of(format).code == CodeType::kBlock || has_biases(format);
}

constexpr bool is_rotated(Format format) {
  return info_of(format).has(FormatInfo::kRotated);
}

}  // namespace colibri
