// Turns operations into kernel launches, the same for every GPU.
#pragma once

#include <map>

#include "gpu/device.h"
#include "gpu/half_inputs.h"

namespace colibri::gpu {

using uint = std::uint32_t;
using ulong = std::uint64_t;

#define constant inline constexpr
#include "metal/arguments.h"
#undef constant

// Narrows a size for a kernel's arguments. Throws InputError if it does not fit.
uint narrow(Index value);

inline Binding binding(const Tensor& tensor) {
  return {tensor.buffer, tensor.offset};
}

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
  Encoder(Device& device, bool exact) : device_(device), exact_(exact) {}

  // Throws InputError for a shape that the kernels do not take.
  std::vector<Launch> encode(const std::vector<Operation>& operations, bool steady);

  // The rest is for the functions that encode one operation.

  bool exact() const { return exact_; }

  // Whether to take a kernel that is made for at most `most` rows.
  bool are_few(Index rows, Index most) const { return !steady_ && rows <= most; }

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
    return launches_.back();
  }

  // Working memory for the current operation alone. What it needs at once has different roles.
  enum class Role {
    kGeneral,
    kRotatedInput,
    kInputHalves,
    kInputScales,
    kGathered,
    kKeptHalves,
    kKeptScales
  };
  Tensor scratch(Role role, Index rows, Index cols);

  // If a product soon needs `out` as halves, where the current operation must write them too.
  const HalfInput* wanted_halves(const Tensor& out);

  // What an earlier operation wrote that way, or null.
  const HalfInput* ready_halves(const Tensor& x, const MatrixLayout& weights) const;

  // Format 6's tables. The codebook also stands in for bindings that a launch does not read.
  Binding codebook();
  Binding rotation_factors(Index cols);

 private:
  std::shared_ptr<Buffer> constant(ConstBytes bytes);

  Device& device_;
  const bool exact_;
  bool steady_ = false;
  std::vector<Launch> launches_;
  std::span<const Operation> upcoming_;
  std::optional<HalfInput> kept_halves_;
  std::optional<HalfInput> new_halves_;  // of the current operation
  std::map<Role, std::shared_ptr<Buffer>> scratch_;
  std::shared_ptr<Buffer> codebook_;
  std::map<Index, std::shared_ptr<Buffer>> rotation_factors_;
};

#define COLIBRI_DECLARE(Op) void encode(const Op& op, Encoder& encoder);
COLIBRI_OPERATIONS(COLIBRI_DECLARE)
#undef COLIBRI_DECLARE

CbSpans spans_arguments(const Spans& spans, Index positions);
CbPages pages_arguments(const Pages& pages);
CbMatrix matrix_arguments(const MatrixLayout& layout);
CbActivation activation_arguments(const Activation& activation);

}  // namespace colibri::gpu
