// Writing and clearing an attention cache.
#include <atomic>

#include "cpu/kernels/pages.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

bool overflows_half(const float* values, Index count) {
  uint overflowed = 0;
  for (Index i = 0; i < count; ++i) {
    overflowed |= cb_overflows_half(values[i]);
  }
  return overflowed != 0;
}

// No conversion here flushes a subnormal half.
void round_to_halves(const float* values, Index count, Half* out) {
  Index i = 0;
  for (; i + kWidth <= count; i += kWidth) {
    store_f16(out + i, load(values + i));
  }
  for (; i < count; ++i) {
    out[i] = float_to_half(values[i]);
  }
}

// Returns the group's scale.
Half round_to_codes(const float* values, Index count, std::int8_t* codes) {
  // Magnitudes are compared as bit patterns, so that a NaN wins and reaches the result.
  uint largest = 0;
  for (Index i = 0; i < count; ++i) {
    largest = std::max(largest, as_type<uint>(values[i]) & 0x7FFFFFFF);
  }
  const Half half = float_to_half(as_type<float>(largest) / 127);
  const float scale = half_to_float(half);
  if (scale == 0 || !std::isfinite(scale)) {
    std::fill_n(codes, count, 0);
    return half;
  }
  for (Index i = 0; i < count; ++i) {
    const auto code = static_cast<int>(std::nearbyint(values[i] / scale));
    codes[i] = static_cast<std::int8_t>(std::clamp(code, -127, 127));
  }
  return half;
}

void write_entry(const Span& span, Index head, Index position, const float* values) {
  const Index count = span.pages.entry;
  switch (span.pages.type) {
    case PageType::kFloat32:
      std::copy_n(values, count, span.entry<float>(head, position));
      break;
    case PageType::kHalf:
      round_to_halves(values, count, span.entry<Half>(head, position));
      break;
    case PageType::kInt8:
      for (Index i = 0; i < count; i += kPageGroup) {
        span.scales(head, position)[i / kPageGroup] =
            round_to_codes(values + i, std::min(kPageGroup, count - i),
                           span.entry<std::int8_t>(head, position) + i);
      }
      break;
  }
}

}  // namespace

void run(const KvWrite& op, Workspace& workspace) {
  const Index first_dim = op.first.cols / op.pages.heads;
  const Index second_dim = op.second.cols / op.pages.heads;
  std::atomic<bool> overflowed = false;
  for (Index number = 0; number < op.spans.count(); ++number) {
    const Span span = Span::checked("kv_write", op.spans, op.pages, op.first.rows, number, 0);
    workspace.for_rows(span.rows, op.first.cols + op.second.cols, [&](Index row, int thread) {
      // The parts are joined first, since a group may take numbers of both.
      float* entry = workspace.per_thread[thread].get<float>(op.pages.entry);
      const float* first = op.first.row(span.first_row + row);
      const float* second = op.second.row(span.first_row + row);
      for (Index head = 0; head < op.pages.heads; ++head) {
        std::copy_n(first + head * first_dim, first_dim, entry);
        std::copy_n(second + head * second_dim, second_dim, entry + first_dim);
        write_entry(span, head, span.start + row, entry);
        if (op.pages.type != PageType::kFloat32 && overflows_half(entry, op.pages.entry)) {
          overflowed = true;
        }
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
