#include "gpu/products.h"

#include "core/errors.h"

namespace colibri::gpu {
namespace {

using Role = Encoder::Role;

bool is_regular(const Tensor& x, const MatrixLayout& layout) {
  return is_tuned(layout) && layout.cols % 8 == 0 && rows_are_aligned(x);
}

Grid simdgroup_grid(Index items, Index rows, Index rows_per_simdgroup) {
  return {items * ceil_div(rows, rows_per_simdgroup * cb_product_simdgroups),
          cb_product_simdgroups * cb_lanes};
}

}  // namespace

ProductKernel choose_kernel(const Tensor& x, Index rows, const MatrixLayout& layout,
                            const Encoder& encoder) {
  const bool exact = encoder.exact();
  if (encoder.are_few(rows, kFewRows)) {
    const bool halves = !exact && suits_half_product(x, layout);
    return halves ? ProductKernel::kHalves : ProductKernel::kCanonical;
  }
  const bool in_groups = layout.cols % kScaleGroup == 0 && layout.group % kScaleGroup == 0;
  // The stride counts for a single row too, which in a steady program must do as several would.
  const bool units =
      !exact && is_tuned(layout) && in_groups && rows_are_aligned(x) && x.stride % 4 == 0;
  return units ? ProductKernel::kMatrixUnits : ProductKernel::kCanonicalTiles;
}

Index tile_inputs(ProductKernel kernel) {
  switch (kernel) {
    case ProductKernel::kCanonicalTiles:
      return cb_tile_inputs;
    case ProductKernel::kMatrixUnits:
      return cb_block_side;
    default:
      return 1;
  }
}

ProductInput::ProductInput(const Tensor& x, const MatrixLayout& layout, ProductKernel kernel,
                           const Selection& selection, Encoder& encoder)
    : kernel_(kernel), selection_(selection), encoder_(encoder), x_(x) {
  if (is_rotated(layout.format)) {
    x_ = encoder.scratch(Role::kRotatedInput, x.rows, x.cols);
    encoder.launch("cb_rotate", {x.rows, cb_row_threads}, rows_arguments(x, x, x_, 0),
                   {binding(x), encoder.rotation_factors(x.cols), binding(x_)});
  }
  if (kernel == ProductKernel::kHalves) {
    halve_groups(layout);
  } else if (kernel == ProductKernel::kMatrixUnits) {
    halve_rows(layout);
  }
}

void ProductInput::halve_groups(const MatrixLayout& layout) {
  if (const HalfInput* ready = encoder_.ready_halves(x_, layout)) {
    x_ = ready->halves;
    half_scales_ = ready->scales;
    return;
  }
  const Tensor halves = encoder_.scratch(Role::kInputHalves, x_.rows, x_.cols / 2);
  half_scales_ = encoder_.scratch(Role::kInputScales, x_.rows, x_.cols / kScaleGroup);
  const CbHalveArguments arguments{rows_arguments(x_, x_, x_, 0), {}, has_byte_codes(layout)};
  encoder_.launch("cb_halve_inputs", Grid::cells(x_.rows, x_.cols / 8), arguments,
                  {binding(x_), binding(halves), binding(*half_scales_)});
  x_ = halves;
}

void ProductInput::halve_rows(const MatrixLayout& layout) {
  const Index padded_cols = round_up(x_.cols, cb_step_cols);
  const Tensor halves = encoder_.scratch(Role::kInputHalves, x_.rows, padded_cols / 2);
  half_scales_ = encoder_.scratch(Role::kInputScales, x_.rows, 1);
  const CbHalveArguments arguments{rows_arguments(x_, x_, x_, 0), {}, has_byte_codes(layout)};
  encoder_.launch("cb_halve_rows", simdgroup_grid(1, x_.rows, 1), arguments,
                  {binding(x_), binding(halves), binding(*half_scales_)});
  x_ = halves;
}

void ProductInput::multiply(const MatrixLayout& layout, const Tensor& out) const {
  launch(arguments(layout, out), out);
}

bool ProductInput::can_gate(ProductKernel kernel, const MatrixLayout& gate,
                            const MatrixLayout& up) {
  const bool fast = kernel == ProductKernel::kHalves || kernel == ProductKernel::kMatrixUnits;
  const bool aligned_alike = (up.codes - gate.codes) % 16 == 0 && up.scales % 4 == 0;
  const bool strided_alike =
      up.code_stride == gate.code_stride && up.scale_stride == gate.scale_stride;
  return fast && up.format == gate.format && up.group == gate.group && aligned_alike &&
         strided_alike;
}

void ProductInput::multiply_and_gate(const MatrixLayout& gate, const MatrixLayout& up,
                                     const Activation& activation, const Tensor& out) const {
  CbProductArguments gated = arguments(gate, out);
  gated.gated = true;
  gated.up_codes = static_cast<ulong>(up.codes);
  gated.up_scales = static_cast<ulong>(up.scales);
  gated.activation = activation_arguments(activation);
  launch(gated, out);
}

CbProductArguments ProductInput::arguments(const MatrixLayout& layout, const Tensor& out) const {
  require(layout.codes % 8 == 0 && layout.scales % 4 == 0, "matmul",
          "weights aligned to 8 bytes on a GPU");
  CbProductArguments arguments{};
  arguments.matrix = matrix_arguments(layout.row_range(0, out.cols));
  arguments.inputs = narrow(out.rows);
  arguments.inputs_per_row = narrow(out.rows / x_.rows);
  arguments.tile_inputs = narrow(tile_inputs(kernel_));
  arguments.heads = narrow(selection_.heads);
  arguments.routed = selection_.ids.has_value();
  arguments.regular = is_regular(x_, layout);
  arguments.x_stride = narrow(x_.stride);
  arguments.out_stride = narrow(out.stride);
  return arguments;
}

void ProductInput::launch(const CbProductArguments& arguments, const Tensor& out) const {
  const Binding codebook = encoder_.codebook();
  const std::vector<Binding> bindings{binding(x_),
                                      selection_.weights,
                                      selection_.ids.value_or(codebook),
                                      codebook,
                                      binding(out),
                                      selection_.ids ? selection_.weights : codebook,
                                      selection_.gathered.value_or(codebook),
                                      half_scales_ ? binding(*half_scales_) : codebook};
  const auto run = [&](const char* kernel, Grid grid) {
    encoder_.launch(kernel, grid, arguments, bindings).indirect = selection_.storage;
  };
  const Index matrices = arguments.gated ? 2 : 1;  // which share the rows that a group takes
  switch (kernel_) {
    case ProductKernel::kCanonical:
      return run("cb_product", simdgroup_grid(out.rows, out.cols, 1));
    case ProductKernel::kCanonicalTiles:
      return run("cb_tiled_product", simdgroup_grid(selection_.tiles, out.cols, cb_tile_rows));
    case ProductKernel::kHalves:
      return run("cb_half_product", simdgroup_grid(out.rows, out.cols, cb_half_rows / matrices));
    case ProductKernel::kMatrixUnits:
      return run("cb_matrix_product",
                 {selection_.tiles * ceil_div(out.cols, cb_block_side / matrices), cb_row_threads});
  }
}

void encode(const Matmul& op, Encoder& encoder) {
  const Index rows = op.x.rows / op.heads;
  const MatrixLayout& layout = op.weights.layout;
  const ProductKernel kernel = choose_kernel(op.x, rows, layout, encoder);
  const Selection selection{.weights = {op.weights.buffer, 0},
                            .heads = op.heads,
                            .tiles = ceil_div(rows, tile_inputs(kernel)) * op.heads};
  ProductInput(op.x, layout, kernel, selection, encoder).multiply(layout, op.out);
}

}  // namespace colibri::gpu
