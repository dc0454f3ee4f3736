// Products of integer weights with many inputs, on the matrix unit.
//
// Tile registers are named by literals: 0 to 3 hold sums, 4 and 5 weights, 6 and 7 inputs.
#include "cpu/kernels/amx/operands.h"

namespace colibri::cpu::amx {
namespace {

constexpr Index kGroupBytes = kScaleGroup * sizeof(std::uint16_t);

struct alignas(64) TileShapes {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileShapes kTileShapes;

// The sums of a panel's rows with 16 inputs.
using Sums = Tile[kPanelTiles];

// What to ask for while a panel is multiplied.
struct Lookahead {
  PanelPrefetch weights;
  // The panels of a slab share out the next slab's inputs: each takes some lines of every tile.
  Index input_offset;  // bytes from a tile in use to the first such line
  Index input_lines;
};

Lookahead look_ahead(const ProductTask& task, const PanelOrder& order, const Panel& panel) {
  const Index lines = ceil_div(kTileRows, ceil_div(task.end - task.first, kPanelRows));
  const Index first_line = (panel.first_row - task.first) / kPanelRows * lines;
  const bool has_more =
      (panel.first_group + order.slab_groups()) * kScaleGroup < task.weights.layout.cols;
  return {{task.weights, order.after(panel)},
          order.slab_groups() * Index{sizeof(Tile)} + first_line * kLineBytes,
          has_more ? std::min(lines, kTileRows - first_line) : 0};
}

void prefetch_inputs(const Tile* in_use, const Lookahead& ahead) {
  for (Index line = 0; line < ahead.input_lines; ++line) {
    prefetch(reinterpret_cast<const char*>(in_use) + ahead.input_offset + line * kLineBytes);
  }
}

// Adds a panel's products with the 16 inputs from `input` to sums[0], and if `kBoth`, those with
// the next 16 to sums[1]. Inputs are loaded with the hint that keeps them from evicting the panel.
template <bool kBoth>
void multiply_tiles(const ProductTask& task, const Panel& panel, const UnpackedPanel& unpacked,
                    Index input, Sums* sums, Lookahead& ahead) {
  if (panel.first_group == 0) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  } else {
    _tile_stream_loadd(0, &sums[0][0], kLineBytes);
    _tile_stream_loadd(1, &sums[0][1], kLineBytes);
    if constexpr (kBoth) {
      _tile_stream_loadd(2, &sums[1][0], kLineBytes);
      _tile_stream_loadd(3, &sums[1][1], kLineBytes);
    }
  }
  const auto tiles_of = [&](Index first) {
    return reinterpret_cast<const Tile*>(task.input(first)) + panel.first_group;
  };
  const Tile* x = tiles_of(input);
  const Tile* later_x = kBoth ? tiles_of(input + kTileRows) : nullptr;
  for (Index group = 0; group < panel.groups; ++group) {
    _tile_stream_loadd(6, &x[group], kLineBytes);
    _tile_loadd(4, &unpacked[group][0], kLineBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(5, &unpacked[group][1], kLineBytes);
    _tile_dpbf16ps(1, 5, 6);
    prefetch_inputs(&x[group], ahead);
    if constexpr (kBoth) {
      _tile_stream_loadd(7, &later_x[group], kLineBytes);
      _tile_dpbf16ps(2, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
      prefetch_inputs(&later_x[group], ahead);
    }
    ahead.weights.step();
  }
  _tile_stored(0, &sums[0][0], kLineBytes);
  _tile_stored(1, &sums[0][1], kLineBytes);
  if constexpr (kBoth) {
    _tile_stored(2, &sums[1][0], kLineBytes);
    _tile_stored(3, &sums[1][1], kLineBytes);
  }
}

void store_sums(const ProductTask& task, Index first_row, const Sums* sums) {
  const Index inputs = std::ssize(task.outputs);
  for (Index input = 0; input < inputs; input += kTileRows) {
    for (Index tile = 0; tile < kPanelTiles; ++tile) {
      Wide results[kTileRows];
      std::memcpy(results, &sums[input / kTileRows][tile], sizeof(results));
      transpose_words(results);
      for (Index i = 0; i < std::min(kTileRows, inputs - input); ++i) {
        store_results(task, input + i, first_row + tile * kTileRows, results[i]);
      }
    }
  }
}

void multiply(const ProductTask& task) {
  const Index input_tiles = ceil_div(std::ssize(task.outputs), kTileRows);
  Sums* all_sums =
      task.scratch.get<Sums>(ceil_div(task.end - task.first, kPanelRows) * input_tiles);
  UnpackedPanel unpacked;
  const PanelOrder order(task, kGroupBytes);
  _tile_loadconfig(&kTileShapes);
  for (Panel panel = order.first(); order.has(panel); panel = order.after(panel)) {
    unpack_panel(task, panel, unpacked);
    // GCC's tile loads do not tell it that they read memory.
    asm volatile("" : : "r"(unpacked) : "memory");
    Sums* sums = all_sums + (panel.first_row - task.first) / kPanelRows * input_tiles;
    Lookahead ahead = look_ahead(task, order, panel);
    Index tile = 0;
    for (; tile + 2 <= input_tiles; tile += 2) {
      multiply_tiles<true>(task, panel, unpacked, tile * kTileRows, sums + tile, ahead);
    }
    if (tile < input_tiles) {
      multiply_tiles<false>(task, panel, unpacked, tile * kTileRows, sums + tile, ahead);
    }
    ahead.weights.finish();
    if (order.ends_rows(panel)) {
      store_sums(task, panel.first_row, sums);
    }
  }
  _tile_release();  // or the system saves 8 KB of tiles at every switch of threads
}

Index input_bytes(Index cols) {
  return cols / kScaleGroup * kGroupBytes;
}

}  // namespace

constinit const ProductKernel kTiledIntegerProduct{.name = "tiled_integer_products",
                                                   .input_bytes = input_bytes,
                                                   .prepare = nullptr,
                                                   .multiply = multiply,
                                                   .task_rows = kPanelTaskRows,
                                                   .bundle = kTileRows,
                                                   .prepare_bundle = prepare_inputs};

}  // namespace colibri::cpu::amx
