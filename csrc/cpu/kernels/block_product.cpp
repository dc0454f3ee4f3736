// GGUF's and MLX's formats times a few inputs: one pass over the weights, at the speed of memory.
//
// The commonest formats go from memory to the products in registers. The others are unpacked into
// the first-level cache on the way. An input's result does not depend on the others.
#include "cpu/kernels/blocks/readers.h"
#include "cpu/kernels/products.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace blocks {
namespace {

constexpr int kInputsAtOnce = kBytes == 32 ? 2 : 4;  // AVX2 has half the registers
constexpr Index kLeastPrefetchBytes = 8192;

// The two kinds of source have the same members. `move_to` comes before the others.
template <Format kFormat>
class InPlace {
 public:
  static constexpr Shape kShape = Reader<kFormat>::kShape;

  explicit InPlace(const MatrixView& weights) : weights_(weights) {}

  [[gnu::always_inline]] void move_to(Index row, Index chunk, Index rows_ahead) {
    constexpr Index kScaleBytes = storage_of(info_of(kFormat).scale).bytes;
    codes_ = weights_.codes(row) + chunk * info_of(kFormat).block_bytes;
    scales_ = weights_.scales(row) + chunk * kScaleBytes;
    ask_for(codes_ + rows_ahead * weights_.layout.code_stride, info_of(kFormat).block_bytes);
    ask_for(scales_ + rows_ahead * weights_.layout.scale_stride, kScaleBytes);
  }
  [[gnu::always_inline]] Codes codes(int vector) const {
    return Reader<kFormat>::codes(stored(), vector * kBytes);
  }
  [[gnu::always_inline]] Factors factors() const { return Reader<kFormat>::factors(stored()); }
  static constexpr int zero() { return kShape.zero; }

 private:
  Stored stored() const { return {weights_.layout, codes_, scales_, nullptr}; }

  const MatrixView weights_;
  const std::uint8_t* codes_ = nullptr;
  const std::uint8_t* scales_ = nullptr;
};

template <int kLargest, int kHalves>
class ThroughCache {
 public:
  static constexpr Shape kShape{0, kLargest, kHalves, true};

  explicit ThroughCache(const MatrixView& weights) : weights_(weights), unpacker_(weights.layout) {}

  // Several chunks at once, since a load of what narrower stores have just written must wait.
  void move_to(Index row, Index chunk, Index rows_ahead) {
    current_ = chunk % kChunksAtOnce;
    const Index left = ceil_div(weights_.layout.cols, kChunkCols) - chunk;
    for (Index i = 0; current_ == 0 && i < std::min(left, kChunksAtOnce); ++i) {
      unpacker_.ask_for_chunk(weights_, row + rows_ahead, chunk + i);
      unpacker_.unpack(weights_, row, chunk + i, unpacked_[i]);
    }
  }
  Codes codes(int vector) const { return unpacked_[current_].codes[vector]; }
  const Factors& factors() const { return unpacked_[current_].factors; }
  int zero() const { return unpacker_.shape.zero; }

 private:
  static constexpr Index kChunksAtOnce = 16;

  const MatrixView& weights_;
  const Unpacker unpacker_;
  Unpacked unpacked_[kChunksAtOnce];
  Index current_ = 0;
};

// One input's sums for one row. Vectors take turns, so that a sum need not wait for the last.
struct RowSums {
  float total() const { return sum_of_lanes(products[0] + products[1], offsets); }

  Sums products[2];
  Floats offsets;
};

template <typename Source, int kInputs>
[[gnu::always_inline]] inline void add_chunk(const Source& weights,
                                             const InputChunk* const (&inputs)[kInputs],
                                             Index chunk, RowSums (&sums)[kInputs]) {
  constexpr Shape kShape = Source::kShape;
  constexpr int kLowering = lowering(kShape.largest);
  constexpr int kVectorsAHalf = kChunkVectors / kShape.halves;
  constexpr int kLanesAScale = kScaleGroup / 4 / kShape.halves;
  const Factors& factors = weights.factors();
#pragma GCC unroll 2
  for (int half = 0; half < kShape.halves; ++half) {
    const Floats of_zero = factors.scales[half] * static_cast<float>(kLowering - weights.zero());
    const Floats offsets = !kShape.has_offsets ? of_zero
                           : kLowering == 0 && weights.zero() == 0
                               ? factors.offsets[half]
                               : factors.offsets[half] + of_zero;
    Floats scales[kInputs];
#pragma GCC unroll 4
    for (int i = 0; i < kInputs; ++i) {
      scales[i] = factors.scales[half] * inputs[i][chunk].scales[half];
      sums[i].offsets = fma(offsets, inputs[i][chunk].sums[half], sums[i].offsets);
    }
#pragma GCC unroll 16
    for (int step = 0; step < kVectorsAHalf; ++step) {
      const int vector = half * kVectorsAHalf + step;
      const Codes codes = weights.codes(vector) ^ kLowering * kEachByte;
#pragma GCC unroll 4
      for (int i = 0; i < kInputs; ++i) {
        const auto x = load<Codes>(inputs[i][chunk].codes + vector * kBytes);
        const Sums dots = to_sums(add_dots<range_of(kShape.largest)>(Dots{}, codes, x));
        const Sums factor = spread<kLanesAScale>(scales[i], step * kLanes / kLanesAScale);
        sums[i].products[vector % 2] = multiply_add(dots, factor, sums[i].products[vector % 2]);
      }
    }
  }
}

// The task's rows times the inputs from `input` on.
template <typename Source, int kInputs = kInputsAtOnce>
void multiply_inputs(const ProductTask& task, Index input = 0) {
  const MatrixLayout& layout = task.weights.layout;
  const Index chunks = ceil_div(layout.cols, kChunkCols);
  const Index rows_ahead = ceil_div(kLeastPrefetchBytes, layout.code_stride);
  Source weights(task.weights);
  for (; input + kInputs <= std::ssize(task.outputs); input += kInputs) {
    const InputChunk* inputs[kInputs];
    for (int i = 0; i < kInputs; ++i) {
      inputs[i] = reinterpret_cast<const InputChunk*>(task.input(input + i));
    }
    for (Index row = task.first; row < task.end; ++row) {
      RowSums sums[kInputs] = {};
      for (Index chunk = 0; chunk < chunks; ++chunk) {
        weights.move_to(row, chunk, rows_ahead);
        add_chunk(weights, inputs, chunk, sums);
      }
#pragma GCC unroll 4
      for (int i = 0; i < kInputs; ++i) {
        task.outputs[input + i][row] = sums[i].total();
      }
    }
  }
  if constexpr (kInputs > 1) {
    if (input < std::ssize(task.outputs)) {
      multiply_inputs<Source, kInputs / 2>(task, input);
    }
  }
}

void multiply_few(const ProductTask& task) {
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
  switch (task.weights.layout.format) {
    case Format::kQ4K:
      return multiply_inputs<InPlace<Format::kQ4K>>(task);
    case Format::kQ5K:
      return multiply_inputs<InPlace<Format::kQ5K>>(task);
    case Format::kQ6K:
      return multiply_inputs<InPlace<Format::kQ6K>>(task);
    case Format::kIq4Xs:
      return multiply_inputs<InPlace<Format::kIq4Xs>>(task);
    default:
      break;
  }
#endif
  const Shape shape = Unpacker(task.weights.layout).shape;
  if (shape.halves == 2) {
    multiply_inputs<ThroughCache<127, 2>>(task);
  } else if (lowering(shape.largest) == 0) {
    multiply_inputs<ThroughCache<127, 1>>(task);
  } else if constexpr (lowering(255) != 0) {
    multiply_inputs<ThroughCache<255, 1>>(task);
  }
}

}  // namespace
}  // namespace blocks

constinit const ProductKernel kBlockProduct{.name = "block_products",
                                            .input_bytes = blocks::input_bytes,
                                            .prepare = blocks::prepare_input,
                                            .multiply = blocks::multiply_few,
                                            .most_inputs = 2 * blocks::kInputsAtOnce};

}  // namespace colibri::cpu::COLIBRI_ISA
