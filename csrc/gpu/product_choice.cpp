#include "gpu/product_choice.h"

#include <algorithm>

namespace colibri::gpu {
namespace {

// With more inputs than this, it pays the canonical order to share each weight among a tile.
constexpr Index kFewInputs = 3;
// Float weights that are read no more than this in all stay in the GPU's cache, where reading them
// for each input costs less than rounding them.
constexpr Index kMostRereadBytes = 16 << 20;
constexpr Index kMostNarrowInputs = 48;
// Routing is uneven: with a higher mean than this, many experts get more than one tile of eight.
constexpr Index kMostMeanInputs = 5;
constexpr Index kManyRows = 8192;

// The narrow kernel unpacks the weights again for each 16 inputs, but keeps far more loads in
// flight. So it also takes a product that would give the other too few threadgroups.
bool suits_narrow(const ProductLoad& load, Index cores) {
  const Index mean = ceil_div(load.inputs, load.matrices);
  const Index groups =
      load.matrices * ceil_div(mean, cb_block_side) * ceil_div(load.rows, cb_block_side);
  return mean <= kMostNarrowInputs || 4 * groups < 3 * cores;
}

}  // namespace

ProductLoad load_of(const Matmul& op) {
  return {op.x.rows, op.x.rows / op.heads, op.heads, op.out.cols};
}

ProductLoad load_of(const MoeBlockBegin& op, Index rows) {
  const Index slots = rows * op.ids.cols;
  return {slots, rows, std::min(slots, op.table.cols / 2), op.layout.gate.rows};
}

ProductKernel choose_kernel(const Tensor& x, const MatrixLayout& layout, const ProductLoad& load,
                            const Encoder& encoder) {
  const bool in_groups = layout.cols % kScaleGroup == 0 && layout.group % kScaleGroup == 0;
  // The stride counts for a single row too, which in a steady program must do as several would.
  const bool aligned = rows_are_aligned(x) && (x.stride % 4 == 0 || !encoder.steady());
  if (encoder.exact() || !is_read_in_runs(layout) || !in_groups || !aligned) {
    return load.most <= kFewInputs ? ProductKernel::kCanonical : ProductKernel::kCanonicalTiles;
  }
  if (encoder.steady()) {
    return ProductKernel::kMatrixUnits;
  }
  // A short row is a single load, so a simdgroup for a few of very many would have little to do.
  const bool is_tall = layout.cols <= 8 * cb_lanes && load.matrices * load.rows >= kManyRows;
  const bool in_blocks = is_in_blocks(layout.format);
  if (!is_tall && load.most == 1) {
    const bool has_half_codes = in_blocks ? is_tuned(layout) : layout.group != 0;
    return has_half_codes ? ProductKernel::kHalves : ProductKernel::kCanonical;
  }
  if (!is_tall && !in_blocks && layout.group == 0 &&
      load.inputs * bytes_of(layout, load.rows) <= kMostRereadBytes) {
    return ProductKernel::kCanonical;
  }
  if (!suits_narrow(load, encoder.cores())) {
    return ProductKernel::kMatrixUnits;
  }
  const bool few = load.most <= cb_narrow_inputs || load.inputs <= kMostMeanInputs * load.matrices;
  const bool has_double =
      encoder.has(in_blocks ? "cb_double_product_of_blocks" : "cb_double_product");
  return few || !has_double ? ProductKernel::kNarrow : ProductKernel::kDouble;
}

Index tile_inputs(ProductKernel kernel, const Encoder& encoder) {
  switch (kernel) {
    case ProductKernel::kCanonicalTiles:
      return cb_tile_inputs;
    case ProductKernel::kNarrow:
      return cb_narrow_inputs;
    case ProductKernel::kDouble:
      return 2 * cb_narrow_inputs;
    case ProductKernel::kMatrixUnits:
      return encoder.tile_side();
    default:
      return 1;
  }
}

uint shared_form(ProductKernel kernel, const MatrixLayout& layout) {
  if (is_rotated(layout.format) || !takes_halves(kernel) || kernel == ProductKernel::kMatrixUnits) {
    return cb_no_halves;
  }
  return kernel == ProductKernel::kHalves ? cb_halves_by_group : cb_halves_by_step;
}

}  // namespace colibri::gpu
