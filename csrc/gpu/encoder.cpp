#include "gpu/encoder.h"

#include <algorithm>
#include <utility>

#include "core/codebooks.h"
#include "core/errors.h"
#include "core/lattice.h"
#include "gpu/half_inputs.h"

namespace colibri::gpu {
namespace {

// Small buffers of a role take turns, so that launches that share no data share no memory either,
// and may run side by side.
constexpr Index kSmallScratchBytes = 1 << 20;
constexpr Index kSmallScratchTurns = 3;

}  // namespace

bool same_window(const Tensor& a, const Tensor& b) {
  return a.buffer == b.buffer && a.offset == b.offset && a.rows == b.rows && a.cols == b.cols &&
         a.stride == b.stride;
}

uint narrow(Index value) {
  require(value >= 0 && value < Index{1} << 31, "gpu", "sizes below 2^31, got ", value);
  return static_cast<uint>(value);
}

CbRowsArguments rows_arguments(const Tensor& x, const Tensor& y, const Tensor& out, float factor) {
  return {.rows = narrow(out.rows),
          .cols = narrow(out.cols),
          .x_stride = narrow(x.repeating_stride()),
          .y_stride = narrow(y.repeating_stride()),
          .out_stride = narrow(out.stride),
          .factor = factor};
}

CbSpans spans_arguments(const Spans& spans, Index positions) {
  return {.rows = narrow(positions / spans.count()),
          .first_row = narrow(spans.first_row),
          .stride = narrow(spans.starts.stride)};
}

CbPages pages_arguments(const Pages& pages) {
  return {.offset = static_cast<ulong>(pages.offset),
          .head_bytes = static_cast<ulong>(pages.head_bytes()),
          .entry_bytes = narrow(pages.entry_bytes()),
          .capacity = narrow(pages.capacity()),
          .table_stride = narrow(pages.table.stride / 2),
          .type = static_cast<uint>(pages.type)};
}

CbMatrix matrix_arguments(const MatrixLayout& layout) {
  constexpr uint kInt4Row = 2;  // cb_int4_row, whose kernels find a scale without dividing
  const bool int4_row = layout.format == Format::kInt4Grouped && layout.group >= layout.cols;
  return {.codes = static_cast<ulong>(layout.codes),
          .scales = static_cast<ulong>(layout.scales),
          .bias_distance = static_cast<ulong>(layout.bias_distance),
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

Encoder::Encoder(Device* device, bool exact)
    : device_(device),
      exact_(exact),
      traits_(device ? device->traits() : Traits{}),
      tile_side_(tile_sides().front()) {}

std::vector<Index> Encoder::tile_sides() const {
  if (has("cb_matrix_product") && has("cb_matrix_product_of_blocks")) {
    return {cb_block_side, cb_small_block_side};
  }
  return {cb_small_block_side};
}

void Encoder::use_tile_side(Index side) {
  require(std::ranges::count(tile_sides(), side) > 0, "gpu", "a tile that this GPU has, got ",
          side);
  tile_side_ = side;
}

std::vector<Launch> Encoder::encode(const Recording& recording) {
  Temporaries own;
  temporaries_ = recording.temporaries ? recording.temporaries.get() : &own;
  steady_ = recording.steady;
  launches_.clear();
  small_uses_.clear();
  kept_halves_.reset();
  new_halves_.reset();
  for (upcoming_ = recording.operations; !upcoming_.empty();) {
    const std::span<const Operation> rest = upcoming_;
    absorb(1);
    std::visit([&](const auto& op) { gpu::encode(op, *this); }, rest.front());
    const auto spoils = [&](const Operation& op) {
      return may_overwrite(op, kept_halves_->source);
    };
    const std::span<const Operation> done = rest.first(rest.size() - upcoming_.size());
    if (new_halves_ || (kept_halves_ && std::ranges::any_of(done, spoils))) {
      kept_halves_ = std::exchange(new_halves_, std::nullopt);
    }
  }
  kept_halves_.reset();
  return std::exchange(launches_, {});
}

HalfInput Encoder::wanted_halves(const Tensor& out) {
  const uint form = form_wanted_soon(out, *this);
  if (form == cb_no_halves) {
    return HalfInput::none(out);
  }
  new_halves_ = {out, form, scratch(Role::kKeptHalves, out.rows, out.cols / 2),
                 scratch(Role::kKeptScales, out.rows, out.cols / kScaleGroup)};
  return *new_halves_;
}

const HalfInput* Encoder::ready_halves(const Tensor& x, uint form) const {
  const bool suits = kept_halves_ && kept_halves_->form == form;
  return suits && same_window(kept_halves_->source, x) ? &*kept_halves_ : nullptr;
}

Tensor Encoder::scratch(Role role, Index rows, Index cols) {
  const bool is_small = 4 * rows * cols <= kSmallScratchBytes;
  const Index turn = is_small ? small_uses_[role]++ % kSmallScratchTurns : kSmallScratchTurns;
  return temporary({static_cast<int>(role), turn}, rows, cols);
}

Tensor Encoder::block_scratch(Index index, Index rows, Index cols) {
  constexpr int kNoRole = -1;
  return temporary({kNoRole, index}, rows, cols);
}

Tensor Encoder::temporary(Temporaries::Key key, Index rows, Index cols) {
  const auto allocator = [&](Index size) { return allocate(size); };
  return {temporaries_->take(key, 4 * rows * cols, allocator), 0, rows, cols, cols};
}

std::shared_ptr<Buffer> Encoder::allocate(Index size) {
  return device_ ? device_->allocate(size) : std::make_shared<Buffer>(size);
}

Binding Encoder::codebook() {
  static_assert(offsetof(Codebooks, iq3_s) == 4 * cb_iq3_s_rows);
  static_assert(offsetof(Codebooks, iq2_xxs) == 4 * cb_iq2_xxs_rows);
  static_assert(offsetof(Codebooks, iq2_xs) == 4 * cb_iq2_xs_rows);
  static_assert(offsetof(Codebooks, iq2_s) == 4 * cb_iq2_s_rows);
  static_assert(offsetof(Codebooks, iq1) == 4 * cb_iq1_rows);
  if (!codebook_) {
    codebook_ = constant({reinterpret_cast<const std::uint8_t*>(&kCodebooks), sizeof(kCodebooks)});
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
  std::shared_ptr<Buffer> buffer = allocate(std::ssize(bytes));
  if (device_) {
    buffer->store(0, bytes);
  }
  return buffer;
}

}  // namespace colibri::gpu
