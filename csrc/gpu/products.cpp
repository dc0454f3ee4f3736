#include "gpu/products.h"

#include "core/errors.h"

namespace colibri::gpu {
namespace {

bool is_regular(const Tensor& x, const MatrixLayout& layout) {
  return layout.cols % 8 == 0 && rows_are_aligned(x);
}

bool suits_halves(const Tensor& x, const MatrixLayout& layout) {
  return layout.group != 0 && layout.group % kScaleGroup == 0 && layout.cols % kScaleGroup == 0 &&
         rows_are_aligned(x);
}

Grid product_grid(Index items, Index rows, Index rows_per_simdgroup) {
  return {items * ceil_div(rows, rows_per_simdgroup * cb_product_simdgroups),
          cb_product_simdgroups * cb_lanes};
}

}  // namespace

ProductInput::ProductInput(const Tensor& x, const MatrixLayout& layout, const Selection& selection,
                           Encoder& encoder)
    : selection_(selection), encoder_(encoder), x_(x) {
  using Role = Encoder::Role;
  if (layout.format == Format::kLattice) {
    x_ = encoder.scratch(Role::kPreparedInput, x.rows, x.cols);
    encoder.launch("cb_rotate", {x.rows, cb_row_threads}, rows_arguments(x, x, x_, 0),
                   {binding(x), encoder.rotation_factors(x.cols), binding(x_)});
  } else if (!encoder.exact() && selection.tiles == 0 && suits_halves(x, layout)) {
    x_ = encoder.scratch(Role::kPreparedInput, x.rows, x.cols / 2);
    half_scales_ = encoder.scratch(Role::kInputScales, x.rows, x.cols / kScaleGroup);
    const CbHalveArguments arguments{.rows = narrow(x.rows),
                                     .cols = narrow(x.cols),
                                     .x_stride = narrow(x.stride),
                                     .byte_codes = layout.code_row_bytes() == layout.cols};
    encoder.launch("cb_halve_inputs", Grid::cells(x.rows, x.cols / 8), arguments,
                   {binding(x), binding(x_), binding(*half_scales_)});
  }
}

void ProductInput::multiply(const MatrixLayout& layout, const Tensor& out) const {
  require(layout.codes % 8 == 0 && layout.scales % 4 == 0, "matmul",
          "weights aligned to 8 bytes on a GPU");
  const CbProductArguments arguments{.matrix = matrix_arguments(layout.row_range(0, out.cols)),
                                     .inputs = narrow(out.rows),
                                     .inputs_per_row = narrow(out.rows / x_.rows),
                                     .heads = narrow(selection_.heads),
                                     .routed = selection_.ids.has_value(),
                                     .regular = is_regular(x_, layout),
                                     .x_stride = narrow(x_.stride),
                                     .out_stride = narrow(out.stride),
                                     .padding = 0};
  const Binding codebook = encoder_.codebook();
  std::vector<Binding> bindings{binding(x_),
                                selection_.weights,
                                selection_.ids.value_or(codebook),
                                half_scales_ ? binding(*half_scales_) : codebook,
                                binding(out),
                                selection_.ids ? selection_.weights : codebook};
  const char* kernel = "cb_product";
  Grid grid = product_grid(out.rows, out.cols, 1);
  if (half_scales_) {
    kernel = "cb_half_product";
    grid = product_grid(out.rows, out.cols, cb_half_rows);
  } else if (selection_.tiles > 0) {
    kernel = "cb_tiled_product";
    grid = product_grid(selection_.tiles, out.cols, cb_tile_rows);
    bindings.push_back(selection_.gathered.value_or(codebook));
  }
  encoder_.launch(kernel, grid, arguments, std::move(bindings)).indirect = selection_.storage;
}

void encode(const Matmul& op, Encoder& encoder) {
  const Index rows = op.x.rows / op.heads;
  const Selection selection{
      .weights = {op.weights.buffer, 0},
      .heads = op.heads,
      .tiles = rows > kFewRows ? ceil_div(rows, cb_tile_inputs) * op.heads : 0};
  ProductInput(op.x, op.weights.layout, selection, encoder).multiply(op.weights.layout, op.out);
}

}  // namespace colibri::gpu
