// One span's rows and its cache, as the kernels find them through a page table.
#pragma once

#include <limits>

#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {

using Half = std::uint16_t;

// `count` is a multiple of 8.
inline void widen_halves(const Half* halves, Index count, float* out) {
  for (Index i = 0; i < count; i += kWidth) {
    store(out + i, load_f16(halves + i));
  }
}

struct Span {
  // Span `number` of an operation that has `all_rows`. Throws InputError if it lacks a page
  // for its rows, or for the `reach` positions before them.
  static Span checked(const char* operation, const Spans& spans, const Pages& pages, Index all_rows,
                      Index number, Index reach = std::numeric_limits<Index>::max()) {
    const Index rows = all_rows / spans.count();
    const Index start = first_position(spans, number);
    require(start >= 0 && start + rows <= pages.capacity(), operation,
            "positions within a cache of ", pages.capacity(), ", got ", rows, " from ", start);
    const ulong* table = pages.table.row<ulong>(number);
    const Index first_page = std::max<Index>(start - reach, 0) / kAttentionBlock;
    require(std::count(table + first_page, table + ceil_div(start + rows, kAttentionBlock), 0) == 0,
            operation, "a page for each of ", start + rows, " positions");
    return {number * rows, rows, start, pages, table, pages.offset};
  }

  template <typename T = std::uint8_t>
  T* entry(Index head, Index position) const {
    return reinterpret_cast<T*>(head_address(head, position) +
                                position % kAttentionBlock * pages.entry_bytes());
  }

  // Those of an entry's groups, in 8-bit pages.
  Half* scales(Index head, Index position) const {
    const ulong first = head_address(head, position) + kAttentionBlock * pages.entry_bytes();
    return reinterpret_cast<Half*>(first) + position % kAttentionBlock * pages.groups();
  }

  ulong head_address(Index head, Index position) const {
    return table[position / kAttentionBlock] + offset + head * pages.head_bytes();
  }

  // Floats of working memory that `floats` and `float_scales` need.
  Index widened_size() const {
    return pages.type == PageType::kFloat32 ? 0 : kAttentionBlock * (pages.entry + pages.groups());
  }

  // The scales of the first `count` entries of an 8-bit page, widened into `memory`.
  const float* float_scales(Index head, Index page, Index count, float* memory) const {
    widen_halves(scales(head, page * kAttentionBlock), round_up(count * pages.groups(), kWidth),
                 memory);
    return memory;
  }

  // The first `count` entries of a page as float32: in place, or else widened into `memory`.
  const float* floats(Index head, Index page, Index count, float* memory) const {
    const Index first = page * kAttentionBlock;
    const Index width = pages.entry;
    if (pages.type == PageType::kFloat32) {
      return entry<float>(head, first);
    }
    if (pages.type == PageType::kHalf) {
      widen_halves(entry<Half>(head, first), count * width, memory);
      return memory;
    }
    const float* scale = float_scales(head, page, count, memory + kAttentionBlock * width);
    const std::int8_t* codes = entry<std::int8_t>(head, first);
    for (Index start = 0; start < count * width; start += width) {
      for (Index group = start; group < start + width; group += kPageGroup) {
        const Floats factor = splat(*scale++);
        for (Index i = group; i < std::min(group + kPageGroup, start + width); i += kWidth) {
          store(memory + i, to_floats(load_int8(codes + i)) * factor);
        }
      }
    }
    return memory;
  }

  Index first_row;  // among the operation's
  Index rows;
  Index start;  // the position of that row
  const Pages& pages;
  const ulong* table;
  Index offset;  // bytes from an address in the table to this cache
};

}  // namespace colibri::cpu::COLIBRI_ISA
