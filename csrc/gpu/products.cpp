#include "gpu/products.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"

namespace colibri::gpu {
namespace {

using Role = Encoder::Role;

constexpr Index kCoreSimdgroups = 32;

// A kernel, and its twin for the formats of GGUF and MLX.
struct Twins {
  const char* plain;
  const char* of_blocks;
};

constexpr Twins kProduct{"cb_product", "cb_product_of_blocks"};
constexpr Twins kTiledProduct{"cb_tiled_product", "cb_tiled_product_of_blocks"};
constexpr Twins kHalfProduct{"cb_half_product", "cb_half_product_of_blocks"};
constexpr Twins kNarrowProduct{"cb_narrow_product", "cb_narrow_product_of_blocks"};
constexpr Twins kDoubleProduct{"cb_double_product", "cb_double_product_of_blocks"};
constexpr Twins kMatrixProduct{"cb_matrix_product", "cb_matrix_product_of_blocks"};
constexpr Twins kSmallMatrixProduct{"cb_small_matrix_product", "cb_small_matrix_product_of_blocks"};

Grid simdgroup_grid(Index items, Index rows, Index rows_per_simdgroup) {
  return {items * ceil_div(rows, rows_per_simdgroup * cb_product_simdgroups),
          cb_product_simdgroups * cb_lanes};
}

// How many simdgroups share the `steps` of a row. More make more and shorter threadgroups, which
// wait less for memory. Fewer let a threadgroup's loads of the inputs serve more rows.
uint splits_for(Index steps, Index row_tiles, Index most, const Encoder& encoder) {
  const Index wanted = kCoreSimdgroups * encoder.cores();
  Index splits = 1;
  while (splits < most && 2 * splits <= steps &&
         (2 * splits < most || row_tiles * splits < wanted)) {
    splits *= 2;
  }
  return narrow(splits);
}

// Kernels fetch scales one at a time.
bool scales_are_aligned(const MatrixLayout& layout) {
  return layout.group == 0 || layout.scales % storage_of(info_of(layout.format).scale).bytes == 0;
}

CbProductArguments product_arguments(const ProductInput& input, const MatrixLayout& layout,
                                     const Selection& selection, const Tensor& out) {
  const Index alignment = is_in_blocks(layout.format) && !is_tuned(layout) ? 4 : 8;
  require(layout.codes % alignment == 0 && scales_are_aligned(layout), "matmul",
          "weights aligned to ", alignment, " bytes on a GPU");
  CbProductArguments arguments{};
  arguments.matrix = matrix_arguments(layout.row_range(0, out.cols));
  arguments.inputs = narrow(out.rows);
  arguments.inputs_per_row = narrow(selection.inputs_per_row);
  arguments.tile_inputs = narrow(selection.tile_inputs);
  arguments.tiles = narrow(selection.tiles);
  arguments.reads_by_place = selection.reads_by_place;
  arguments.writes_by_place = selection.writes_by_place;
  arguments.heads = narrow(selection.heads);
  arguments.routed = selection.ids.has_value();
  arguments.regular =
      is_read_in_runs(layout) && layout.cols % 8 == 0 && rows_are_aligned(input.values);
  arguments.x_stride = narrow(input.values.stride);
  arguments.out_stride = narrow(out.stride);
  arguments.bias_stride = selection.biases ? narrow(selection.biases->stride) : 0;
  arguments.row_bytes = narrow(layout.code_row_bytes());
  return arguments;
}

void launch_product(const ProductInput& input, const MatrixLayout& layout,
                    CbProductArguments arguments, const Selection& selection, const Tensor& out,
                    Encoder& encoder) {
  const Binding codebook = encoder.codebook();
  const Index sides = arguments.gated ? 2 : 1;  // which share the rows that a group takes
  const auto run = [&](Twins kernels, Grid grid) {
    Launch& launch = encoder.launch(
        is_in_blocks(layout.format) ? kernels.of_blocks : kernels.plain, grid, arguments,
        {binding(input.values), selection.weights, selection.ids.value_or(codebook), codebook,
         binding(out), selection.ids ? selection.weights : codebook,
         selection.gathered.value_or(codebook), input.scales ? binding(*input.scales) : codebook,
         selection.biases ? binding(*selection.biases) : codebook});
    launch.indirect = selection.storage;
    // The matrix units take as long over a tile that is half empty.
    const Index inputs =
        selection.tile_inputs > 1 ? selection.tiles * selection.tile_inputs : out.rows;
    launch.work = sides * (static_cast<double>(inputs) * out.cols * layout.cols +
                           kByteWork * selection.matrices * bytes_of(layout, out.cols));
    launch.may_do_far_less = selection.ids.has_value();
  };
  switch (input.kernel) {
    case ProductKernel::kCanonical:
      return run(kProduct, simdgroup_grid(out.rows, out.cols, 1));
    case ProductKernel::kCanonicalTiles:
      return run(kTiledProduct, simdgroup_grid(selection.tiles, out.cols, cb_tile_rows));
    case ProductKernel::kHalves: {
      const Index row_tiles = ceil_div(out.cols, cb_half_rows / sides);
      arguments.splits = splits_for(ceil_div(layout.cols, kScaleGroup * cb_lanes),
                                    out.rows * row_tiles, cb_product_simdgroups, encoder);
      return run(kHalfProduct, simdgroup_grid(out.rows, row_tiles * arguments.splits, 1));
    }
    case ProductKernel::kNarrow:
    case ProductKernel::kDouble: {
      const Index row_tiles = ceil_div(out.cols, cb_narrow_rows / sides);
      const Index busy_tiles =
          std::min(selection.tiles, std::max(selection.matrices, out.rows / selection.tile_inputs));
      arguments.splits = splits_for(ceil_div(layout.cols, cb_step_cols), busy_tiles * row_tiles,
                                    cb_narrow_simdgroups, encoder);
      const Index groups = ceil_div(row_tiles * arguments.splits, cb_narrow_simdgroups);
      return run(input.kernel == ProductKernel::kNarrow ? kNarrowProduct : kDoubleProduct,
                 {selection.tiles * groups, cb_narrow_simdgroups * cb_lanes});
    }
    case ProductKernel::kMatrixUnits: {
      const Index side = encoder.tile_side();
      return run(side == cb_block_side ? kMatrixProduct : kSmallMatrixProduct,
                 {selection.tiles * ceil_div(out.cols, side / sides), 2 * side});
    }
  }
}

}  // namespace

void ProductInput::fill(const Tensor& x, Encoder& encoder, std::optional<Binding> gathered) const {
  const uint form = kernel == ProductKernel::kHalves ? cb_halves_by_group : cb_halves_by_step;
  const CbHalveArguments arguments{rows_arguments(x, x, x, 0), {}, form, gathered.has_value()};
  const bool by_row = kernel == ProductKernel::kMatrixUnits;
  encoder.launch(by_row ? "cb_halve_rows" : "cb_halve_inputs",
                 by_row ? simdgroup_grid(1, x.rows, 1) : Grid::cells(x.rows, x.cols / 8), arguments,
                 {binding(x), binding(values), binding(*scales), gathered.value_or(binding(x))});
}

ProductInput prepare_input(const Tensor& x, const MatrixLayout& layout, ProductKernel kernel,
                           Encoder& encoder, std::optional<Binding> gathered) {
  if (const HalfInput* ready = encoder.ready_halves(x, shared_form(kernel, layout))) {
    return {kernel, ready->halves, ready->scales};
  }
  Tensor source = x;
  if (is_rotated(layout.format)) {
    source = encoder.scratch(Role::kRotatedInput, x.rows, x.cols);
    encoder.launch("cb_rotate", {x.rows, cb_row_threads}, rows_arguments(x, x, source, 0),
                   {binding(x), encoder.rotation_factors(x.cols), binding(source)});
  }
  if (!takes_halves(kernel)) {
    return {kernel, source};
  }
  Role role = Role::kInputHalves;
  const ProductInput input = ProductInput::for_halves(source, kernel, [&](Index rows, Index cols) {
    return encoder.scratch(std::exchange(role, Role::kInputScales), rows, cols);
  });
  input.fill(source, encoder, gathered);
  return input;
}

void multiply(const ProductInput& input, const MatrixLayout& layout, const Selection& selection,
              const Tensor& out, Encoder& encoder) {
  const CbProductArguments arguments = product_arguments(input, layout, selection, out);
  launch_product(input, layout, arguments, selection, out, encoder);
}

bool can_gate(ProductKernel kernel, const MatrixLayout& gate, const MatrixLayout& up) {
  const bool aligned_alike = (up.codes - gate.codes) % 16 == 0 && scales_are_aligned(up);
  const bool strided_alike = up.code_stride == gate.code_stride &&
                             up.scale_stride == gate.scale_stride &&
                             up.bias_distance == gate.bias_distance;
  return takes_halves(kernel) && up.format == gate.format && up.group == gate.group &&
         aligned_alike && strided_alike;
}

void multiply_and_gate(const ProductInput& input, const ExpertLayout& layout,
                       const Activation& activation, const Selection& selection, const Tensor& out,
                       Encoder& encoder) {
  CbProductArguments arguments = product_arguments(input, layout.gate, selection, out);
  arguments.gated = true;
  arguments.up_codes = static_cast<ulong>(layout.up.codes);
  arguments.up_scales = static_cast<ulong>(layout.up.scales);
  arguments.activation = activation_arguments(activation);
  launch_product(input, layout.gate, arguments, selection, out, encoder);
}

void encode(const Matmul& op, Encoder& encoder) {
  const MatrixLayout& layout = op.weights.layout;
  const ProductLoad load = load_of(op);
  const ProductKernel kernel = choose_kernel(op.x, layout, load, encoder);
  Selection selection;
  selection.weights = {op.weights.buffer, 0};
  selection.heads = selection.matrices = op.heads;
  selection.tile_inputs = tile_inputs(kernel, encoder);
  selection.tiles = ceil_div(load.most, selection.tile_inputs) * op.heads;
  multiply(prepare_input(op.x, layout, kernel, encoder), layout, selection, op.out, encoder);
}

}  // namespace colibri::gpu
