// Products of floating weights: with a few inputs at the speed of memory, and with many from a
// panel in which a vector holds one column of several rows, so that no sum crosses lanes.
#include "cpu/kernels/fp8.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/wide.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

constexpr int kChains = 4;  // independent sums, to hide the latency of an fma
constexpr Index kPrefetchBytes = 2048;

template <Floats (*kLoad)(const void*), Index kElementBytes>
void multiply_rows(const ProductTask& task) {
  const Index cols = task.weights.layout.cols;
  for (Index row = task.first; row < task.end; ++row) {
    const std::uint8_t* weights = task.weights.codes(row);
    for (Index input = 0; input < std::ssize(task.outputs); ++input) {
      const auto* x = reinterpret_cast<const float*>(task.input(input));
      Floats sums[kChains] = {};
      for (Index start = 0; start < cols; start += kChains * kWidth) {
        __builtin_prefetch(weights + start * kElementBytes + kPrefetchBytes);
        for (int chain = 0; chain < kChains; ++chain) {
          const Index i = start + chain * kWidth;
          sums[chain] = fma(kLoad(weights + i * kElementBytes), load(x + i), sums[chain]);
        }
      }
      task.outputs[input][row] = join_lanes(join_vectors<kChains>(sums));
    }
  }
}

// Up to a block of codes times x, before the scale. `cols` is a multiple of kScaleGroup.
[[gnu::always_inline]] inline Wide fp8_block_dot(const std::uint8_t* codes, const float* x,
                                                 Index cols) {
  Wide sums[2] = {};
#pragma GCC unroll 8
  for (Index col = 0; col < cols; col += kFp8Run) {
    const auto [low, high] = load_fp8(codes + col);
    sums[0] = fma(low, load<Wide>(x + col), sums[0]);
    sums[1] = fma(high, load<Wide>(x + col + kWideLanes), sums[1]);
  }
  return (sums[0] + sums[1]) * kFp8Unit;
}

float fp8_row_dot(const MatrixView& weights, Index row, const float* x) {
  const std::uint8_t* codes = weights.codes(row);
  const std::uint8_t* scales = weights.scales(row);
  const Index cols = weights.layout.cols;
  Wide sums = {};
  Index col = 0;
  for (; col + kFp8Block <= cols; col += kFp8Block, scales += sizeof(float)) {
    __builtin_prefetch(codes + col + kPrefetchBytes);
    __builtin_prefetch(codes + col + kPrefetchBytes + kFp8Block / 2);
    sums =
        fma(fp8_block_dot(codes + col, x + col, kFp8Block), broadcast(load<float>(scales)), sums);
  }
  if (col < cols) {
    sums =
        fma(fp8_block_dot(codes + col, x + col, cols - col), broadcast(load<float>(scales)), sums);
  }
  const auto vectors = as_type<std::array<Floats, kWideLanes / kWidth>>(sums);
  return join_lanes(join_vectors<kWideLanes / kWidth>(vectors.data()));
}

void multiply_fp8_rows(const ProductTask& task) {
  for (Index row = task.first; row < task.end; ++row) {
    for (Index input = 0; input < std::ssize(task.outputs); ++input) {
      const auto* x = reinterpret_cast<const float*>(task.input(input));
      task.outputs[input][row] = fp8_row_dot(task.weights, row, x);
    }
  }
}

using Multiply = void (*)(const ProductTask& task);

// Null for a format that has none.
Multiply kernel_for(Format format) {
  switch (format) {
    case Format::kF32:
      return multiply_rows<load<Floats>, 4>;
    case Format::kBf16:
      return multiply_rows<load_bf16, 2>;
    case Format::kF16:
      return multiply_rows<load_f16, 2>;
    case Format::kFp8:
      return multiply_fp8_rows;
    default:
      return nullptr;
  }
}

void multiply(const ProductTask& task) {
  kernel_for(task.weights.layout.format)(task);
}

constexpr int kStrips = kTaskRowStep / kWideLanes;
constexpr int kTileInputs = 12 / kStrips;  // twelve sums, which any set's registers hold

// decoded: [kWidth, cols]. panel: [cols, kTaskRowStep]. Rows past the task's end repeat its last.
void pack_panel(const ProductTask& task, Index first_row, float* decoded, float* panel) {
  const Index cols = task.weights.layout.cols;
  for (Index done = 0; done < kTaskRowStep; done += kWidth) {
    for (Index i = 0; i < kWidth; ++i) {
      decode_row(task.weights, std::min(first_row + done + i, task.end - 1), decoded + i * cols);
    }
    for (Index col = 0; col < cols; col += kWidth) {
      Floats square[kWidth];
      for (Index i = 0; i < kWidth; ++i) {
        square[i] = load(decoded + i * cols + col);
      }
      transpose(square);
      for (Index i = 0; i < kWidth; ++i) {
        store(panel + (col + i) * kTaskRowStep + done, square[i]);
      }
    }
  }
}

// A panel times the inputs from `input` on.
template <int kInputs>
void multiply_tiles(const ProductTask& task, const float* panel, Index first_row, Index input) {
  const Index rows = std::min(kTaskRowStep, task.end - first_row);
  for (; input + kInputs <= std::ssize(task.outputs); input += kInputs) {
    Wide sums[kInputs][kStrips] = {};
    for (Index col = 0; col < task.weights.layout.cols; ++col) {
#pragma GCC unroll 12
      for (int i = 0; i < kInputs; ++i) {
        const Wide x = broadcast(reinterpret_cast<const float*>(task.input(input + i))[col]);
        for (int strip = 0; strip < kStrips; ++strip) {
          const Wide weights = load<Wide>(panel + col * kTaskRowStep + strip * kWideLanes);
          sums[i][strip] = fma(weights, x, sums[i][strip]);
        }
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kInputs; ++i) {
      // A copy of variable length straight from the sums would keep them out of registers.
      float results[kTaskRowStep];
      for (int strip = 0; strip < kStrips; ++strip) {
        store(results + strip * kWideLanes, sums[i][strip]);
      }
      std::copy_n(results, rows, task.outputs[input + i] + first_row);
    }
  }
  if constexpr (kInputs > 1) {
    multiply_tiles<kInputs / 2>(task, panel, first_row, input);
  }
}

void multiply_panels(const ProductTask& task) {
  const Index cols = task.weights.layout.cols;
  float* panel = task.scratch.get<float>((kTaskRowStep + kWidth) * cols);
  for (Index first_row = task.first; first_row < task.end; first_row += kTaskRowStep) {
    pack_panel(task, first_row, panel + kTaskRowStep * cols, panel);
    multiply_tiles<kTileInputs>(task, panel, first_row, 0);
  }
}

Index input_bytes(Index cols) {
  return cols * sizeof(float);
}

void prepare(const float* x, const MatrixLayout& weights, std::uint8_t* prepared) {
  std::memcpy(prepared, x, input_bytes(weights.cols));
}

}  // namespace

bool has_float_kernels(Format format) {
  return kernel_for(format) != nullptr;
}

constinit const ProductKernel kFloatProduct{.name = "float_products",
                                            .input_bytes = input_bytes,
                                            .prepare = prepare,
                                            .multiply = multiply,
                                            .most_inputs = 6};
constinit const ProductKernel kTiledFloatProduct{"tiled_float_products", input_bytes, prepare,
                                                 multiply_panels};

}  // namespace colibri::cpu::COLIBRI_ISA
