#include "gpu/fusion.h"

#include <algorithm>

namespace colibri::gpu {
namespace {

constexpr Index kRunCols = 8 * cb_row_threads;  // that a group takes with one run for each thread
// One threadgroup reads all that a row's experts wrote. Beyond this, a launch of many is faster.
constexpr Index kMostMixedNumbers = 16384;

// Threads of one launch do not wait for each other, so none may write where another reads or
// writes.
class Windows {
 public:
  void read(const Tensor& tensor) { read_.push_back(&tensor); }
  void write(const Tensor& tensor) { written_.push_back(&tensor); }

  bool are_apart_and_aligned() const {
    const auto is_alone = [&](const Tensor* tensor) {
      const auto shares = [&](const Tensor* other) {
        return other != tensor && other->buffer == tensor->buffer;
      };
      return std::ranges::none_of(read_, shares) && std::ranges::none_of(written_, shares);
    };
    const auto is_aligned = [](const Tensor* tensor) { return rows_are_aligned(*tensor); };
    return std::ranges::all_of(written_, is_alone) && std::ranges::all_of(written_, is_aligned) &&
           std::ranges::all_of(read_, is_aligned);
  }

 private:
  std::vector<const Tensor*> read_;
  std::vector<const Tensor*> written_;
};

bool encode_sum_and_norm(const MoeBlockEnd* mix, const Add* add, const RmsNorm& norm,
                         Encoder& encoder) {
  const Index cols = norm.x.cols;
  const Tensor& x = mix ? mix->outputs : add ? add->y : norm.x;
  Windows windows;
  windows.read(x);
  windows.read(norm.weight);
  windows.write(norm.out);
  bool suits = cols % 8 == 0 && cols <= cb_norm_runs * kRunCols;
  if (mix) {
    windows.write(mix->out);
    suits &= same_window(mix->out, add ? add->y : norm.x) && cols <= cb_mix_runs * kRunCols &&
             mix->weights.cols * cols <= kMostMixedNumbers;
    for (const Tensor* written : {&mix->out, add ? &add->out : &norm.out, &norm.out}) {
      suits &= written->buffer != mix->weights.buffer;
    }
  }
  if (add) {
    windows.read(add->x);
    windows.write(add->out);
    suits &= same_window(add->out, norm.x);
  }
  if (!suits || !windows.are_apart_and_aligned()) {
    return false;
  }

  encoder.absorb((mix ? 1 : 0) + (add ? 1 : 0));
  const HalfInput halves = encoder.wanted_halves(norm.out);
  const Tensor& mixed = mix ? mix->out : norm.out;
  const Tensor& residual = add ? add->x : x;
  const Tensor& added = add ? add->out : norm.out;
  const CbSumArguments arguments{.cols = narrow(cols),
                                 .top_k = narrow(mix ? mix->weights.cols : 0),
                                 .adds = add != nullptr,
                                 .form = halves.form,
                                 .x_stride = narrow(x.repeating_stride()),
                                 .mixed_stride = narrow(mixed.stride),
                                 .residual_stride = narrow(residual.stride),
                                 .added_stride = narrow(added.stride),
                                 .out_stride = narrow(norm.out.stride),
                                 .factor = add ? add->factor : 0.0f,
                                 .epsilon = norm.epsilon};
  encoder.launch("cb_sum_and_norm", {norm.out.rows, cb_row_threads}, arguments,
                 {binding(x), binding(mix ? mix->weights : x), binding(mixed), binding(residual),
                  binding(added), binding(norm.weight), binding(norm.out), binding(halves.halves),
                  binding(halves.scales)});
  return true;
}

// The write that follows a Rope, if it stores that result as keys, beside values of the same width.
const KvWrite* write_of_keys(const Rope& rope, const KvWrite* write) {
  const bool suits = write && same_window(write->first, rope.out) &&
                     write->pages.type != PageType::kInt8 && write->pages.offset % 16 == 0 &&
                     write->second.cols == rope.out.cols &&
                     write->pages.entry == 2 * rope.frequencies.cols &&
                     same_window(write->spans.starts, rope.spans.starts) &&
                     write->spans.first_row == rope.spans.first_row;
  return suits ? write : nullptr;
}

bool encode_turn_heads(const RmsNorm* norm, const Rope& rope, Encoder& encoder) {
  const KvWrite* write = write_of_keys(rope, encoder.next<KvWrite>(norm ? 1 : 0));
  const Tensor& x = norm ? norm->x : rope.x;
  Windows windows;
  windows.read(x);
  windows.write(rope.out);
  if (norm) {
    windows.read(norm->weight);
    windows.write(norm->out);
  }
  if (write) {
    windows.read(write->second);
  }
  const bool suits = (norm || write) && !rope.interleaved && rope.rows_per_position == 1 &&
                     rope.frequencies.cols % 8 == 0 && (!norm || same_window(norm->out, rope.x));
  if (!suits || !windows.are_apart_and_aligned()) {
    return false;
  }

  encoder.absorb((norm ? 1 : 0) + (write ? 1 : 0));
  const Tensor& normed = norm ? norm->out : rope.out;
  const Tensor& values = write ? write->second : x;
  const CbTurnArguments arguments{.pages = write ? pages_arguments(write->pages) : CbPages{},
                                  .spans = spans_arguments(rope.spans, x.rows),
                                  .cols = narrow(x.cols),
                                  .head_dim = narrow(rope.frequencies.cols),
                                  .norms = norm != nullptr,
                                  .caches = write != nullptr,
                                  .x_stride = narrow(x.stride),
                                  .normed_stride = narrow(normed.stride),
                                  .out_stride = narrow(rope.out.stride),
                                  .values_stride = narrow(values.stride),
                                  .epsilon = norm ? norm->epsilon : 0.0f};
  Launch& launch = encoder.launch(
      "cb_turn_heads", {Grid::cells(x.rows, x.cols / 8).groups, cb_row_threads}, arguments,
      {binding(x), binding(norm ? norm->weight : x), binding(normed), binding(rope.frequencies),
       binding(rope.spans.starts), binding(rope.out), binding(values),
       binding(write ? write->pages.table : rope.frequencies),
       binding(write ? write->overflow : rope.out)});
  if (write) {
    launch.indirect = write->pages.storage;
    launch.writes_indirect = true;
  }
  return true;
}

}  // namespace

bool fuse_with_norm(const MoeBlockEnd& op, Encoder& encoder) {
  const auto* add = encoder.next<Add>();
  const auto* norm = encoder.next<RmsNorm>(add ? 1 : 0);
  return norm && encode_sum_and_norm(&op, add, *norm, encoder);
}

bool fuse_with_norm(const Add& op, Encoder& encoder) {
  const auto* norm = encoder.next<RmsNorm>();
  return norm && encode_sum_and_norm(nullptr, &op, *norm, encoder);
}

bool fuse_with_norm(const RmsNorm& op, Encoder& encoder) {
  return encode_sum_and_norm(nullptr, nullptr, op, encoder);
}

bool fuse_with_rope(const RmsNorm& op, Encoder& encoder) {
  const auto* rope = encoder.next<Rope>();
  return rope && encode_turn_heads(&op, *rope, encoder);
}

bool fuse_with_rope(const Rope& op, Encoder& encoder) {
  return encode_turn_heads(nullptr, op, encoder);
}

}  // namespace colibri::gpu
