// GGUF's and MLX's formats times many inputs.
//
// A panel of rows is unpacked a chunk at a time, so that a vector holds four columns of several
// rows. Four bytes of an input, broadcast, then advance all those rows, and no sum crosses lanes.
#include "cpu/kernels/blocks/chunk.h"
#include "cpu/kernels/products.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace blocks {
namespace {

// A tile's integer and float sums take three quarters of the registers.
constexpr int kStrips = kBytes == 16 ? 4 : 2;
constexpr int kTileInputs = kBytes == 64 ? 6 : 3;
constexpr int kPanelRows = kStrips * kLanes;
constexpr int kSteps = kChunkCols / 4;
// A slab is as many chunks of all inputs as stay in the second-level cache while the rows pass.
constexpr Index kSlabBytes = 512 << 10;

using PanelSums = Sums[kStrips];

struct Panel {
  Codes codes[kSteps][kStrips];
  PanelSums scales[2 * kWidth];
  PanelSums offsets[2 * kWidth];
};

// Lanes of a and b in turn, from lane kFirst on.
template <std::size_t kFirst, std::size_t... kLane>
Codes zipped(Codes a, Codes b, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
}

// Each perfect shuffle moves one bit of a lane's row to its column.
[[gnu::always_inline]] inline void transpose_lanes(Codes (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 0; round < std::countr_zero(uint{kLanes}); ++round) {
    Codes mixed[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      const auto lanes = std::make_index_sequence<kLanes>();
      mixed[2 * i] = zipped<0>(rows[i], rows[i + kLanes / 2], lanes);
      mixed[2 * i + 1] = zipped<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = mixed[i];
    }
  }
}

void transpose_factors(const Unpacked* rows, Floats (Factors::*kind)[2], int half,
                       PanelSums* target) {
  for (int first = 0; first < kPanelRows; first += kWidth) {
    Floats square[kWidth];
    for (int i = 0; i < kWidth; ++i) {
      square[i] = (rows[first + i].factors.*kind)[half];
    }
    transpose(square);
    for (int i = 0; i < kWidth; ++i) {
      store(reinterpret_cast<float*>(target[half * kWidth + i]) + first, square[i]);
    }
  }
}

// Rows past the task's end repeat its last; their results are dropped.
void unpack_panel(const ProductTask& task, const Unpacker& unpacker, Index first_row, Index chunk,
                  Panel& panel) {
  Unpacked rows[kPanelRows];
  for (int i = 0; i < kPanelRows; ++i) {
    unpacker.unpack(task.weights, std::min(first_row + i, task.end - 1), chunk, rows[i]);
  }
  const uint lowered = lowering(unpacker.shape.largest) * kEachByte;
  for (int strip = 0; strip < kStrips; ++strip) {
    for (int vector = 0; vector < kChunkVectors; ++vector) {
      Codes square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = rows[strip * kLanes + i].codes[vector];
      }
      transpose_lanes(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        panel.codes[vector * kLanes + i][strip] = lowering(255) ? square[i] ^ lowered : square[i];
      }
    }
  }
  for (int half = 0; half < unpacker.shape.halves; ++half) {
    transpose_factors(rows, &Factors::scales, half, panel.scales);
    if (unpacker.shape.has_offsets) {
      transpose_factors(rows, &Factors::offsets, half, panel.offsets);
    }
  }
}

// Adds the products of the kCount steps from `first`.
template <Range kRange, int kCount, int kInputs>
[[gnu::always_inline]] inline void add_steps(const Panel& panel, int first,
                                             const InputChunk* const (&x)[kInputs],
                                             Dots (&dots)[kInputs][kStrips]) {
  [[maybe_unused]] Dots pairs[kInputs][kStrips] = {};
#pragma GCC unroll 8
  for (int step = 0; step < kCount; ++step) {
#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) {
      const Codes input = Codes{} + load<uint>(x[i]->codes + 4 * (first + step));
#pragma GCC unroll 4
      for (int strip = 0; strip < kStrips; ++strip) {
        const Codes weights = panel.codes[first + step][strip];
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
        if constexpr (kRange == Range::kNibble) {  // whose whole group can be summed in 16 bits
          const __m256i products = _mm256_maddubs_epi16(__m256i(weights), __m256i(input));
          pairs[i][strip] = Dots(_mm256_add_epi16(__m256i(pairs[i][strip]), products));
          if (step == kCount - 1) {
            dots[i][strip] += widen_pairs(__m256i(pairs[i][strip]));
          }
          continue;
        }
#endif
        dots[i][strip] = add_dots<kRange>(dots[i][strip], weights, input);
      }
    }
  }
}

// The stored weights of the panel that comes next, asked for a row at a time during the arithmetic.
struct Upcoming {
  void step() {
    if (row < end) {
      unpacker.ask_for_chunk(weights, row++, chunk);
    }
  }

  const MatrixView& weights;
  const Unpacker& unpacker;
  Index chunk;
  Index row;
  Index end;
};

// Adds a panel's products with the inputs from `input` on to their totals.
template <Range kRange, int kHalves, int kInputs = kTileInputs>
void multiply_tiles(const ProductTask& task, const Panel& panel, Upcoming& next, Index input,
                    PanelSums* totals) {
  constexpr int kGroups = kHalves * kWidth;
  const bool has_offsets = next.unpacker.shape.has_offsets;
  for (; input + kInputs <= std::ssize(task.outputs); input += kInputs) {
    for (int row = 0; row < 8; ++row) {
      next.step();
    }
    const InputChunk* x[kInputs];
    PanelSums sums[kInputs];
#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) {
      x[i] = reinterpret_cast<const InputChunk*>(task.input(input + i)) + next.chunk;
#pragma GCC unroll 4
      for (int strip = 0; strip < kStrips; ++strip) {
        sums[i][strip] = next.chunk == 0 ? Sums{} : totals[input + i][strip];
      }
    }
    const auto entry = [](const auto& array, int group) {
      return load<std::remove_cvref_t<decltype(array[0][0])>>(
          reinterpret_cast<const std::uint8_t*>(array) + 4 * group);
    };
#pragma GCC unroll 1
    for (int group = 0; group < kGroups; ++group) {
      Dots dots[kInputs][kStrips];
#pragma GCC unroll 8
      for (int i = 0; i < kInputs; ++i) {
#pragma GCC unroll 4
        for (int strip = 0; strip < kStrips; ++strip) {
          dots[i][strip] = Dots{} + entry(x[i]->corrections, group);
        }
      }
      add_steps<kRange, kSteps / kGroups>(panel, group * (kSteps / kGroups), x, dots);
#pragma GCC unroll 8
      for (int i = 0; i < kInputs; ++i) {
#pragma GCC unroll 4
        for (int strip = 0; strip < kStrips; ++strip) {
          const Sums scales = panel.scales[group][strip] * entry(x[i]->scales, group);
          sums[i][strip] = multiply_add(to_sums(dots[i][strip]), scales, sums[i][strip]);
        }
      }
    }
#pragma GCC unroll 1
    for (int group = 0; has_offsets && group < kGroups; ++group) {
#pragma GCC unroll 8
      for (int i = 0; i < kInputs; ++i) {
        const auto sum = broadcast<Sums>(entry(x[i]->sums, group));
#pragma GCC unroll 4
        for (int strip = 0; strip < kStrips; ++strip) {
          sums[i][strip] = multiply_add(panel.offsets[group][strip], sum, sums[i][strip]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) {
#pragma GCC unroll 4
      for (int strip = 0; strip < kStrips; ++strip) {
        totals[input + i][strip] = sums[i][strip];
      }
    }
  }
  if constexpr (kInputs > 1) {
    multiply_tiles<kRange, kHalves, kInputs / 2>(task, panel, next, input, totals);
  }
}

template <int kHalves>
auto tiles_for(int largest) {
  if (range_of(largest) == range_of(15)) {
    return multiply_tiles<range_of(15), kHalves>;
  }
  // Only formats with a scale for 32 columns have codes of eight bits.
  return largest < 128 ? multiply_tiles<range_of(127), kHalves> : multiply_tiles<Range::kByte, 1>;
}

void multiply_many(const ProductTask& task) {
  const Unpacker unpacker(task.weights.layout);
  const Shape& shape = unpacker.shape;
  const auto tiles = shape.halves == 1 ? tiles_for<1>(shape.largest) : tiles_for<2>(shape.largest);
  const Index inputs = std::ssize(task.outputs);
  const Index chunks = ceil_div(task.weights.layout.cols, kChunkCols);
  const Index slab = ceil_div(chunks, ceil_div(chunks * inputs * sizeof(InputChunk), kSlabBytes));
  auto* all_totals =
      task.scratch.get<PanelSums>(ceil_div(task.end - task.first, kPanelRows) * inputs);
  Panel panel;
  for (Index first_chunk = 0; first_chunk < chunks; first_chunk += slab) {
    const Index end_chunk = std::min(first_chunk + slab, chunks);
    for (Index row = task.first; row < task.end; row += kPanelRows) {
      PanelSums* totals = all_totals + (row - task.first) / kPanelRows * inputs;
      for (Index chunk = first_chunk; chunk < end_chunk; ++chunk) {
        unpack_panel(task, unpacker, row, chunk, panel);
        Upcoming next{task.weights, unpacker, chunk, row + kPanelRows, row + 2 * kPanelRows};
        tiles(task, panel, next, 0, totals);
        while (next.row < next.end) {
          next.step();
        }
      }
      for (Index input = 0; end_chunk == chunks && input < inputs; ++input) {
        float* out = task.outputs[input] + row;
        if (row + kPanelRows <= task.end) {
          std::memcpy(out, totals[input], sizeof(PanelSums));
        } else {
          std::memcpy(out, totals[input], (task.end - row) * sizeof(float));
        }
      }
    }
  }
}

}  // namespace
}  // namespace blocks

// Each task fetches all inputs from the shared cache, which is slow, so it should have many rows.
constinit const ProductKernel kTiledBlockProduct{.name = "tiled_block_products",
                                                 .input_bytes = blocks::input_bytes,
                                                 .prepare = blocks::prepare_input,
                                                 .multiply = blocks::multiply_many,
                                                 .task_rows = 256};

}  // namespace colibri::cpu::COLIBRI_ISA
