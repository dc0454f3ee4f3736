// Writing and clearing an attention cache.
#include <atomic>

#include "cpu/kernels/pages.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

// Returns whether a finite value became an infinity. No conversion here flushes a subnormal half.
bool round_to_halves(const float* values, Index count, Half* out) {
  Index i = 0;
  for (; i + kWidth <= count; i += kWidth) {
    store_f16(out + i, load(values + i));
  }
  for (; i < count; ++i) {
    out[i] = float_to_half(values[i]);
  }
  uint overflowed = 0;
  for (i = 0; i < count; ++i) {
    overflowed |= cb_overflows_half(values[i]);
  }
  return overflowed != 0;
}

}  // namespace

void run(const KvWrite& op, Workspace& workspace) {
  const Index first_dim = op.first.cols / op.pages.heads;
  const Index second_dim = op.second.cols / op.pages.heads;
  std::atomic<bool> overflowed = false;
  for (Index number = 0; number < op.spans.count(); ++number) {
    const Span span = Span::checked("kv_write", op.spans, op.pages, op.first.rows, number);
    const auto write = [&](const float* values, Index count, Index head, Index row, Index column) {
      if (!op.pages.half) {
        std::copy_n(values, count, span.entry<float>(head, span.start + row) + column);
      } else if (round_to_halves(values, count,
                                 span.entry<Half>(head, span.start + row) + column)) {
        overflowed = true;
      }
    };
    workspace.for_rows(span.rows, op.first.cols + op.second.cols, [&](Index row, int) {
      const float* first = op.first.row(span.first_row + row);
      const float* second = op.second.row(span.first_row + row);
      for (Index head = 0; head < op.pages.heads; ++head) {
        write(first + head * first_dim, first_dim, head, row, 0);
        write(second + head * second_dim, second_dim, head, row, first_dim);
      }
    });
  }
  if (overflowed) {
    *op.overflow.row(0) = NAN;
  }
}

void run(const KvClear& op, Workspace&) {
  const Index capacity = op.cache.rows / op.kv_heads;
  for (Index head = 0; head < op.kv_heads; ++head) {
    std::fill(op.cache.row(head * capacity + op.begin), op.cache.row(head * capacity + op.end),
              0.0f);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
