// GGUF's and MLX's formats, as the kernels see them: 256 columns at a time, each a byte.
#pragma once

#include "core/formats.h"
#include "cpu/kernels/blocks/bytes.h"

namespace colibri::cpu::COLIBRI_ISA::blocks {

inline constexpr int kChunkCols = 256;
inline constexpr int kChunkVectors = kChunkCols / kBytes;

// A weight is (code - zero) * scale, plus an offset if the format has them.
struct Shape {
  int zero;
  int largest;  // of the codes
  int halves;   // 1 if 32 columns share a scale, and 2 if 16 do
  bool has_offsets;
};

// In the order of their columns. Only the first `halves` vectors count.
struct Factors {
  Floats scales[2];
  Floats offsets[2];
};

struct Unpacked {
  Codes codes[kChunkVectors];
  Factors factors;
};

// Where a whole chunk lies.
struct Stored {
  const MatrixLayout& layout;
  const std::uint8_t* codes;
  const std::uint8_t* scales;
  const std::uint8_t* biases;
};

// How to unpack one matrix.
class Unpacker {
 public:
  explicit Unpacker(const MatrixLayout& layout);

  // Past the end of a row, codes and factors are finite if the row's are.
  void unpack(const MatrixView& matrix, Index row, Index chunk, Unpacked& out) const;
  void ask_for_chunk(const MatrixView& matrix, Index row, Index chunk) const;

  Shape shape;

 private:
  void (*unpack_)(const Stored& stored, Unpacked& out);
  Index code_bytes_;  // of a chunk
  Index scale_bytes_;
};

void decode_row(const MatrixView& matrix, Index row, float* out);

// 256 columns of an input, rounded to int8 in groups of 32 and padded with zeros. The other arrays
// have an entry for each of the weights' scales.
struct alignas(64) InputChunk {
  std::int8_t codes[kChunkCols];
  Floats scales[2];
  Floats sums[2];       // of the rounded values
  Ints corrections[2];  // what the weights' zero takes from the sum of the codes' products
};

Index input_bytes(Index cols);
void prepare_input(const float* x, const MatrixLayout& weights, std::uint8_t* prepared);

}  // namespace colibri::cpu::COLIBRI_ISA::blocks
