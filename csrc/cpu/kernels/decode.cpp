// Stored weights to float32. These values are what the canonical product multiplies.
#include "core/codebooks.h"
#include "core/lattice.h"
#include "cpu/kernels/blocks/chunk.h"
#include "cpu/kernels/codes.h"
#include "cpu/kernels/fp8.h"
#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

template <Floats (*kLoad)(const void*)>
void decode_16_bits(const std::uint8_t* codes, Index cols, float* out) {
  Index col = 0;
  for (; col + kWidth <= cols; col += kWidth) {
    store(out + col, kLoad(codes + 2 * col));
  }
  if (col < cols) {
    std::uint16_t padded[kWidth] = {};
    std::memcpy(padded, codes + 2 * col, 2 * (cols - col));
    const Floats values = kLoad(padded);
    std::memcpy(out + col, &values, sizeof(float) * (cols - col));
  }
}

template <Format kFormat>
void decode_integers(const MatrixView& matrix, Index row, float* out) {
  const std::uint8_t* codes = matrix.codes(row);
  const std::uint8_t* scales = matrix.scales(row);
  const Index cols = matrix.layout.cols;
  const Index group_cols = matrix.layout.group;
  for (Index group = 0, col = 0; col < cols; ++group) {
    const float scale = scale_at<kFormat>(scales, group);
    const Index end = std::min(col + group_cols, cols);
    for (; col + kWidth <= end; col += kWidth) {
      store(out + col, to_floats(codes_at<kFormat>(codes, col)) * code_unit(kFormat) * scale);
    }
    for (; col < end; ++col) {
      out[col] = static_cast<float>(code_at<kFormat>(codes, col)) * code_unit(kFormat) * scale;
    }
  }
}

void decode_fp8(const MatrixView& matrix, Index row, float* out) {
  const std::uint8_t* codes = matrix.codes(row);
  const std::uint8_t* scales = matrix.scales(row);
  const Index cols = matrix.layout.cols;
  const auto decode_run = [&](const std::uint8_t* run, Index col, float* values) {
    const float scale = scale_at<Format::kFp8>(scales, col / kFp8Block);
    const auto [low, high] = load_fp8(run);
    store(values, low * kFp8Unit * scale);
    store(values + kWideLanes, high * kFp8Unit * scale);
  };
  Index col = 0;
  for (; col + kFp8Run <= cols; col += kFp8Run) {
    decode_run(codes + col, col, out + col);
  }
  if (col < cols) {
    std::uint8_t padded[kFp8Run] = {};
    float values[kFp8Run];
    std::memcpy(padded, codes + col, cols - col);
    decode_run(padded, col, values);
    std::memcpy(out + col, values, sizeof(float) * (cols - col));
  }
}

static_assert(info_of(Format::kLattice).block_cols == lattice::kBlockCols &&
              info_of(Format::kLattice).block_bytes == lattice::kBlockBytes);

void decode_lattice_block(const std::uint8_t* block, float* out) {
  const float block_scale = half_to_float(load<std::uint16_t>(block + lattice::kScaleOffset));
  for (Index run = 0; run < lattice::kBlockCols / kWidth; ++run) {
    const uint word = load<uint>(block + lattice::kWordsOffset + run / 4 * 4);
    const float scale = block_scale * (static_cast<float>(2 * (word >> 28) + 1) * 0.125f);
    const uint stored_signs = (word >> (run % 4 * 7)) & 127;
    const uint signs = stored_signs | (__builtin_parity(stored_signs) << 7);
    const ulong magnitudes = load<uint>(kCodebooks.iq3_xxs[block[2 * run]]) |
                             ulong{load<uint>(kCodebooks.iq3_xxs[block[2 * run + 1]])} << 32;
    const Words sign_bits = (signs >> Words{0, 1, 2, 3, 4, 5, 6, 7}) << 31;
    const Floats values = to_floats(load_int8(&magnitudes)) * scale;
    store(out + run * kWidth, as_type<Words>(values) ^ sign_bits);
  }
}

}  // namespace

void decode_row(const MatrixView& matrix, Index row, float* out) {
  const std::uint8_t* codes = matrix.codes(row);
  const Index cols = matrix.layout.cols;
  switch (matrix.layout.format) {
    case Format::kF32:
      std::memcpy(out, codes, cols * sizeof(float));
      break;
    case Format::kBf16:
      decode_16_bits<load_bf16>(codes, cols, out);
      break;
    case Format::kF16:
      decode_16_bits<load_f16>(codes, cols, out);
      break;
    case Format::kFp8:
      decode_fp8(matrix, row, out);
      break;
    case Format::kLattice:
      for (Index block = 0; block < cols / lattice::kBlockCols; ++block) {
        decode_lattice_block(codes + block * lattice::kBlockBytes,
                             out + block * lattice::kBlockCols);
      }
      break;
    default:
      if (is_in_blocks(matrix.layout.format)) {
        return blocks::decode_row(matrix, row, out);
      }
      with_integer_format(matrix.layout.format,
                          [&]<Format kFormat>() { decode_integers<kFormat>(matrix, row, out); });
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
