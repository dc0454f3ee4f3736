// Any of GGUF's and MLX's formats to bytes and factors, and from those to float32.
#include <algorithm>

#include "cpu/kernels/blocks/codebook_readers.h"

namespace colibri::cpu::COLIBRI_ISA::blocks {
namespace {

template <typename Format>
[[gnu::flatten]] void unpack_with(const Stored& stored, Unpacked& __restrict out) {
  if constexpr (requires { Format::eight; }) {
    const std::uint8_t* block = stored.codes;
#pragma GCC unroll 1
    for (Index group = 0; group < kChunkCols / kScaleGroup; ++group) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        ulong eight = Format::eight(block, group, i);
        asm("" : "+r"(eight));  // or the compiler gathers the four into a vector, which is slower
        store(reinterpret_cast<std::uint8_t*>(out.codes) + kScaleGroup * group + 8 * i, eight);
      }
    }
  } else {
#pragma GCC unroll 16
    for (int vector = 0; vector < kChunkVectors; ++vector) {
      out.codes[vector] = Format::codes(stored, vector * kBytes);
    }
  }
  const Factors factors = Format::factors(stored);
#pragma GCC unroll 2
  for (int half = 0; half < Format::kShape.halves; ++half) {
    out.factors.scales[half] = factors.scales[half];
    out.factors.offsets[half] = factors.offsets[half];
  }
}

struct Entry {
  Shape shape;
  void (*unpack)(const Stored& stored, Unpacked& out);
};

template <Format kFormat>
constexpr Entry entry_of() {
  if constexpr (has_biases(kFormat)) {
    using Affine = AffineReader<info_of(kFormat).block_bytes>;
    return {Affine::kShape, unpack_with<Affine>};
  } else if constexpr (is_in_blocks(kFormat)) {
    return {Reader<kFormat>::kShape, unpack_with<Reader<kFormat>>};
  } else {
    return {};
  }
}

constexpr auto kEntries = []<std::size_t... kNumber>(std::index_sequence<kNumber...>) {
  return std::array{entry_of<static_cast<Format>(kNumber)>()...};
}(std::make_index_sequence<kFormatsByNumber.size()>());

}  // namespace

Unpacker::Unpacker(const MatrixLayout& layout) {
  const FormatInfo& info = info_of(layout.format);
  const Entry& entry = kEntries[static_cast<std::size_t>(layout.format)];
  shape = entry.shape;
  unpack_ = entry.unpack;
  code_bytes_ = kChunkCols / info.block_cols * info.block_bytes;
  scale_bytes_ = layout.group == 0 ? 0 : kChunkCols / layout.group * storage_of(info.scale).bytes;
}

void Unpacker::unpack(const MatrixView& matrix, Index row, Index chunk, Unpacked& out) const {
  const MatrixLayout& layout = matrix.layout;
  const std::uint8_t* codes = matrix.codes(row) + chunk * code_bytes_;
  const std::uint8_t* scales = matrix.scales(row) + chunk * scale_bytes_;
  if ((chunk + 1) * kChunkCols <= layout.cols) {
    return unpack_({layout, codes, scales, scales + layout.bias_distance}, out);
  }
  // What follows a row's end may be read, unless the matrix ends too. Its factors are then dropped.
  const Index rows_left = layout.rows - 1 - row;
  if (rows_left * layout.code_stride >= code_bytes_ &&
      rows_left * layout.scale_stride >= scale_bytes_) {
    unpack_({layout, codes, scales, scales + layout.bias_distance}, out);
    const Ints in_row =
        Ints{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int>(layout.cols % kChunkCols / kScaleGroup);
    out.factors.scales[0] = in_row ? out.factors.scales[0] : 0;
    out.factors.offsets[0] = in_row ? out.factors.offsets[0] : 0;
    return;
  }
  std::uint8_t padded_codes[kChunkCols] = {};
  std::uint8_t padded_factors[2][sizeof(Floats)] = {};
  const Index scale_bytes = layout.scale_row_bytes() - chunk * scale_bytes_;
  std::copy_n(codes, layout.code_row_bytes() - chunk * code_bytes_, padded_codes);
  std::copy_n(scales, scale_bytes, padded_factors[0]);
  std::copy_n(scales + layout.bias_distance, scale_bytes, padded_factors[1]);
  unpack_({layout, padded_codes, padded_factors[0], padded_factors[1]}, out);
}

void Unpacker::ask_for_chunk(const MatrixView& matrix, Index row, Index chunk) const {
  const std::uint8_t* scales = matrix.scales(row) + chunk * scale_bytes_;
  ask_for(matrix.codes(row) + chunk * code_bytes_, code_bytes_);
  ask_for(scales, scale_bytes_);
  if (matrix.layout.bias_distance != 0) {
    ask_for(scales + matrix.layout.bias_distance, scale_bytes_);
  }
}

void decode_row(const MatrixView& matrix, Index row, float* out) {
  const Unpacker unpacker(matrix.layout);
  const Shape& shape = unpacker.shape;
  Unpacked unpacked;
  for (Index start = 0; start < matrix.layout.cols; start += kChunkCols) {
    unpacker.unpack(matrix, row, start / kChunkCols, unpacked);
    const auto* codes = reinterpret_cast<const std::uint8_t*>(unpacked.codes);
    for (Index col = 0; col < kChunkCols && start + col < matrix.layout.cols; col += kWidth) {
      const Index factor = col * shape.halves / kScaleGroup;
      const Floats values = to_floats((load_int8(codes + col) & 255) - shape.zero) *
                            unpacked.factors.scales[factor / kWidth][factor % kWidth];
      const float offset = unpacked.factors.offsets[factor / kWidth][factor % kWidth];
      store(out + start + col, shape.has_offsets ? values + offset : values);
    }
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA::blocks
