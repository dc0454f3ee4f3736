// Products in the canonical order: of every 256 columns, lane l of 32 owns 8l to 8l + 7.
//
// A vector holds eight lanes, a quarter of them. Weights and inputs are both rearranged so that
// each quarter's vectors lie one after another in the order that its lanes add them up.
#include "cpu/kernels/products.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

constexpr Index kBlockCols = 256;
constexpr int kQuarters = 4;
constexpr Index kQuarterCols = kBlockCols / kQuarters;
constexpr int kTileWeightRows = 4;
constexpr int kTileInputs = 3;

Index vectors_per_row(Index cols) {
  return round_up(cols, kBlockCols) / kWidth;
}

// The vectors of a quarter that hold any column.
Index quarter_length(Index cols, int quarter) {
  return ceil_div(std::max<Index>(cols - quarter * kQuarterCols, 0), kBlockCols) * kWidth;
}

void arrange(const float* row, Index cols, Floats* arranged) {
  const Index quarter_stride = vectors_per_row(cols) / kQuarters;
  for (Index start = 0; start < cols; start += kQuarterCols) {
    Floats runs[kWidth];
    if (start + kQuarterCols <= cols) {
      for (int lane = 0; lane < kWidth; ++lane) {
        runs[lane] = load(row + start + lane * kWidth);
      }
    } else {
      std::fill_n(runs, kWidth, Floats{});
      std::memcpy(runs, row + start, (cols - start) * sizeof(float));
    }
    transpose(runs);
    const Index quarter = start / kQuarterCols % kQuarters;
    Floats* target = arranged + quarter * quarter_stride + start / kBlockCols * kWidth;
    for (int step = 0; step < kWidth; ++step) {
      target[step] = runs[step];
    }
  }
}

// `weights` holds kTileWeightRows arranged rows, of which those before task.end are kept.
template <int kInputs>
void multiply_tile(const ProductTask& task, const Floats* weights, Index weight_row, Index input) {
  const Index cols = task.weights.layout.cols;
  const Index row_stride = vectors_per_row(cols);
  Floats partials[kTileWeightRows][kInputs][kQuarters];
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    const Index begin = quarter * row_stride / kQuarters;
    const Index end = begin + quarter_length(cols, quarter);
    Floats sums[kTileWeightRows][kInputs] = {};
    for (Index step = begin; step < end; ++step) {
      Floats x[kInputs];
      for (int i = 0; i < kInputs; ++i) {
        x[i] = load(task.input(input + i) + step * sizeof(Floats));
      }
      for (int w = 0; w < kTileWeightRows; ++w) {
        const Floats weight = weights[w * row_stride + step];
        for (int i = 0; i < kInputs; ++i) {
          sums[w][i] = fma(weight, x[i], sums[w][i]);
        }
      }
    }
    for (int w = 0; w < kTileWeightRows; ++w) {
      for (int i = 0; i < kInputs; ++i) {
        partials[w][i][quarter] = sums[w][i];
      }
    }
  }
  for (int w = 0; w < kTileWeightRows && weight_row + w < task.end; ++w) {
    for (int i = 0; i < kInputs; ++i) {
      task.outputs[input + i][weight_row + w] = join_lanes(join_vectors<kQuarters>(partials[w][i]));
    }
  }
}

void multiply(const ProductTask& task) {
  const Index cols = task.weights.layout.cols;
  const Index row_stride = vectors_per_row(cols);
  const Index inputs = std::ssize(task.outputs);
  // Many inputs are read once for a whole panel of weight rows; a few stay in cache anyway.
  const Index panel_rows = inputs > kTileInputs ? kTaskRowStep : kTileWeightRows;
  Floats* panel = task.scratch.get<Floats>((panel_rows + 1) * row_stride);
  float* decoded = reinterpret_cast<float*>(panel + panel_rows * row_stride);

  for (Index first = task.first; first < task.end; first += panel_rows) {
    const Index rows = round_up(std::min(panel_rows, task.end - first), kTileWeightRows);
    for (Index row = 0; row < rows; ++row) {
      decode_row(task.weights, std::min(first + row, task.end - 1), decoded);
      arrange(decoded, cols, panel + row * row_stride);
    }
    for (Index input = 0; input < inputs;) {
      const bool whole_tile = input + kTileInputs <= inputs;
      const auto tile = whole_tile ? multiply_tile<kTileInputs> : multiply_tile<1>;
      for (Index row = 0; row < rows; row += kTileWeightRows) {
        tile(task, panel + row * row_stride, first + row, input);
      }
      input += whole_tile ? kTileInputs : 1;
    }
  }
}

Index input_bytes(Index cols) {
  return vectors_per_row(cols) * sizeof(Floats);
}

void prepare(const float* x, const MatrixLayout& weights, std::uint8_t* prepared) {
  arrange(x, weights.cols, reinterpret_cast<Floats*>(prepared));
}

}  // namespace

constinit const ProductKernel kCanonicalProduct{"canonical_products", input_bytes, prepare,
                                                multiply};

}  // namespace colibri::cpu::COLIBRI_ISA
