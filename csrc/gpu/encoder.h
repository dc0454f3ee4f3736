// Turns operations into kernel launches, the same for every GPU.
#pragma once

#include <map>
#include <span>

#include "gpu/device.h"

namespace colibri::gpu {

using uint = std::uint32_t;
using ulong = std::uint64_t;

#define constant inline constexpr
#include "metal/arguments.h"
#undef constant

// What a byte from memory counts for in a launch's work.
inline constexpr double kByteWork = 8;

// Narrows a size for a kernel's arguments. Throws InputError if it does not fit.
uint narrow(Index value);

inline Binding binding(const Tensor& tensor) {
  return {tensor.buffer, tensor.offset};
}

// Whether every row can be read in float4s.
inline bool rows_are_aligned(const Tensor& tensor) {
  return tensor.offset % 16 == 0 && (tensor.rows == 1 || tensor.stride % 4 == 0);
}

bool same_window(const Tensor& a, const Tensor& b);

// Rows rounded to halves for a product with few inputs.
struct HalfInput {
  // It has bindings that no kernel will follow.
  static HalfInput none(const Tensor& source) { return {source, cb_no_halves, source, source}; }

  Tensor source;
  uint form;  // cb_halves_by_group or cb_halves_by_step
  Tensor halves;
  Tensor scales;
};

// `y` and `factor` mean what the kernel says.
CbRowsArguments rows_arguments(const Tensor& x, const Tensor& y, const Tensor& out, float factor);

struct Grid {
  // A thread for each element of [rows, cols], as the kernels' cb_cell expects.
  static Grid cells(Index rows, Index cols);
  static Grid cells(const Tensor& tensor) { return cells(tensor.rows, tensor.cols); }

  Index groups;
  Index threads;
};

class Encoder {
 public:
  // Without a device it takes placeholders, and its launches serve only to count them.
  Encoder(Device* device, bool exact);

  // As in Backend.
  std::vector<Index> tile_sides() const;
  void use_tile_side(Index side);

  // Throws InputError for a shape that the kernels do not take.
  std::vector<Launch> encode(const Recording& recording);

  // The rest is for the functions that encode one operation.

  bool exact() const { return exact_; }
  Index cores() const { return traits_.cores; }
  bool has(const char* kernel) const { return !traits_.lacking.contains(kernel); }
  Index tile_side() const { return tile_side_; }

  // No choice that changes a bit may then depend on the number of rows.
  bool steady() const { return steady_; }

  // The operations after the current one.
  std::span<const Operation> upcoming() const { return upcoming_; }

  // The one at this place among them, if it is an Op.
  template <typename Op>
  const Op* next(std::size_t place = 0) const {
    return place < upcoming_.size() ? std::get_if<Op>(&upcoming_[place]) : nullptr;
  }

  // The current operation does the work of so many of them too.
  void absorb(std::size_t count) { upcoming_ = upcoming_.subspan(count); }

  template <typename Arguments>
  Launch& launch(const char* kernel, Grid grid, const Arguments& arguments,
                 std::vector<Binding> bindings) {
    static_assert(sizeof(Arguments) <= kMaxArgumentBytes);
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(&arguments);
    launches_.push_back({kernel,
                         narrow(grid.groups),
                         narrow(grid.threads),
                         {bytes, bytes + sizeof(Arguments)},
                         std::move(bindings),
                         {}});
    launches_.back().work = kUsualThreadWork * grid.groups * grid.threads;
    return launches_.back();
  }

  // Working memory for the current operation alone. What it needs at once has different roles.
  enum class Role { kGeneral, kRotatedInput, kInputHalves, kInputScales, kKeptHalves, kKeptScales };
  Tensor scratch(Role role, Index rows, Index cols);

  // Working memory that stays as it is until a MoE block asks for the same `index`.
  Tensor block_scratch(Index index, Index rows, Index cols);

  // If a product soon needs `out` as halves, where the current operation must write them too.
  HalfInput wanted_halves(const Tensor& out);

  // What an earlier operation wrote that way, or null.
  const HalfInput* ready_halves(const Tensor& x, uint form) const;

  // Format 6's tables. The codebook also stands in for bindings that a launch does not read.
  Binding codebook();
  Binding rotation_factors(Index cols);

 private:
  static constexpr double kUsualThreadWork = 256;  // where a kernel has no long loop

  Tensor temporary(Temporaries::Key key, Index rows, Index cols);
  std::shared_ptr<Buffer> allocate(Index size);
  std::shared_ptr<Buffer> constant(ConstBytes bytes);

  Device* device_;
  const bool exact_;
  const Traits traits_;
  Index tile_side_;
  bool steady_ = false;
  std::vector<Launch> launches_;
  std::span<const Operation> upcoming_;
  std::optional<HalfInput> kept_halves_;
  std::optional<HalfInput> new_halves_;  // of the current operation
  Temporaries* temporaries_ = nullptr;
  std::map<Role, Index> small_uses_;
  std::shared_ptr<Buffer> codebook_;
  std::map<Index, std::shared_ptr<Buffer>> rotation_factors_;
};

#define COLIBRI_DECLARE(Op) void encode(const Op& op, Encoder& encoder);
COLIBRI_OPERATIONS(COLIBRI_DECLARE)
#undef COLIBRI_DECLARE

// Whether rows may see far fewer positions than the table has room for. It is wider than the
// longest context by a quarter at most, or by 1,024 positions.
inline bool may_see_few(const Pages& pages, Index span_rows) {
  return pages.capacity() < 4 * (span_rows + 1024);
}

CbSpans spans_arguments(const Spans& spans, Index positions);
CbPages pages_arguments(const Pages& pages);
CbMatrix matrix_arguments(const MatrixLayout& layout);
CbActivation activation_arguments(const Activation& activation);

}  // namespace colibri::gpu
