#include "gpu/encoder.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"
#include "core/lattice.h"

namespace colibri::gpu {

uint narrow(Index value) {
  require(value >= 0 && value < Index{1} << 31, "gpu", "sizes below 2^31, got ", value);
  return static_cast<uint>(value);
}

CbRowsArguments rows_arguments(const Tensor& x, const Tensor& y, const Tensor& out, float factor) {
  return {.rows = narrow(out.rows),
          .cols = narrow(out.cols),
          .x_stride = narrow(x.stride),
          .y_stride = narrow(y.stride),
          .out_stride = narrow(out.stride),
          .factor = factor};
}

CbSpans spans_arguments(const Spans& spans, Index positions) {
  return {.rows = narrow(positions / spans.count()),
          .first_row = narrow(spans.first_row),
          .stride = narrow(spans.starts.stride)};
}

CbPages pages_arguments(const Pages& pages) {
  require(pages.type != PageType::kInt8, "a GPU", "pages of float32 or halves, got 8 bits");
  return {.offset = static_cast<ulong>(pages.offset),
          .head_bytes = static_cast<ulong>(pages.head_bytes()),
          .entry_bytes = narrow(pages.entry_bytes()),
          .capacity = narrow(pages.capacity()),
          .table_stride = narrow(pages.table.stride / 2),
          .halves = pages.type == PageType::kHalf};
}

CbMatrix matrix_arguments(const MatrixLayout& layout) {
  constexpr uint kInt4Row = 2;  // cb_int4_row, whose kernels find a scale without dividing
  const bool int4_row = layout.format == Format::kInt4Grouped && layout.group >= layout.cols;
  return {.codes = static_cast<ulong>(layout.codes),
          .scales = static_cast<ulong>(layout.scales),
          .format = int4_row ? kInt4Row : static_cast<uint>(layout.format),
          .rows = narrow(layout.rows),
          .cols = narrow(layout.cols),
          .group = narrow(layout.group),
          .code_stride = narrow(layout.code_stride),
          .scale_stride = narrow(layout.scale_stride)};
}

CbActivation activation_arguments(const Activation& activation) {
  return {static_cast<uint>(activation.kind), activation.gate_cap, activation.up_cap};
}

Grid Grid::cells(Index rows, Index cols) {
  return {rows * ceil_div(cols, cb_row_threads),
          std::min<Index>(round_up(cols, cb_lanes), cb_row_threads)};
}

std::vector<Launch> Encoder::encode(const std::vector<Operation>& operations, bool steady) {
  steady_ = steady;
  launches_.clear();
  kept_halves_.reset();
  new_halves_.reset();
  upcoming_ = operations;
  for (const Operation& operation : operations) {
    upcoming_ = upcoming_.subspan(1);
    std::visit([&](const auto& op) { gpu::encode(op, *this); }, operation);
    if (new_halves_ || (kept_halves_ && may_overwrite(operation, kept_halves_->source))) {
      kept_halves_ = std::exchange(new_halves_, std::nullopt);
    }
  }
  kept_halves_.reset();
  return std::exchange(launches_, {});
}

const HalfInput* Encoder::wanted_halves(const Tensor& out) {
  const MatrixLayout* weights = exact_ || steady_ ? nullptr : next_half_product(out, upcoming_);
  if (weights == nullptr) {
    return nullptr;
  }
  new_halves_ = {out, has_byte_codes(*weights), scratch(Role::kKeptHalves, out.rows, out.cols / 2),
                 scratch(Role::kKeptScales, out.rows, out.cols / kScaleGroup)};
  return &*new_halves_;
}

const HalfInput* Encoder::ready_halves(const Tensor& x, const MatrixLayout& weights) const {
  return kept_halves_ && kept_halves_->suits(x, weights) ? &*kept_halves_ : nullptr;
}

Tensor Encoder::scratch(Role role, Index rows, Index cols) {
  // Launches that were encoded with a smaller buffer keep it alive.
  std::shared_ptr<Buffer>& buffer = scratch_[role];
  if (!buffer || buffer->size() < 4 * rows * cols) {
    buffer = device_.allocate(4 * rows * cols);
  }
  return {buffer, 0, rows, cols, cols};
}

Binding Encoder::codebook() {
  if (!codebook_) {
    codebook_ = constant({&lattice::kCodebook[0][0], sizeof(lattice::kCodebook)});
  }
  return {codebook_, 0};
}

Binding Encoder::rotation_factors(Index cols) {
  std::shared_ptr<Buffer>& buffer = rotation_factors_[cols];
  if (!buffer) {
    const std::vector<float> factors = lattice::rotation_factors(cols);
    buffer = constant({reinterpret_cast<const std::uint8_t*>(factors.data()), 4 * factors.size()});
  }
  return {buffer, 0};
}

std::shared_ptr<Buffer> Encoder::constant(ConstBytes bytes) {
  std::shared_ptr<Buffer> buffer = device_.allocate(std::ssize(bytes));
  buffer->store(0, bytes);
  return buffer;
}

}  // namespace colibri::gpu
