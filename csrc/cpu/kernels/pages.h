// One span's rows and its cache, as the kernels find them through a page table.
#pragma once

#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {

using Half = std::uint16_t;

struct Span {
  // Span `number` of an operation that has `all_rows`. Throws InputError if it lacks a page.
  static Span checked(const char* operation, const Spans& spans, const Pages& pages, Index all_rows,
                      Index number) {
    const Index rows = all_rows / spans.count();
    const Index start = first_position(spans, number);
    require(start >= 0 && start + rows <= pages.capacity(), operation,
            "positions within a cache of ", pages.capacity(), ", got ", rows, " from ", start);
    const ulong* table = pages.table.row<ulong>(number);
    require(std::count(table, table + ceil_div(start + rows, kAttentionBlock), 0) == 0, operation,
            "a page for each of ", start + rows, " positions");
    return {number * rows, rows, start, pages, table, pages.offset};
  }

  template <typename T = std::uint8_t>
  T* entry(Index head, Index position) const {
    const Index place = head * pages.head_positions + position % kAttentionBlock;
    return reinterpret_cast<T*>(table[position / kAttentionBlock] + offset +
                                place * pages.entry_bytes());
  }

  // Floats of working memory that `floats` needs.
  Index widened_size() const { return pages.half ? kAttentionBlock * pages.entry : 0; }

  // The first `count` entries of a page as float32: in place, or else widened into `memory`.
  const float* floats(Index head, Index page, Index count, float* memory) const {
    if (!pages.half) {
      return entry<float>(head, page * kAttentionBlock);
    }
    const Half* halves = entry<Half>(head, page * kAttentionBlock);
    for (Index i = 0, end = count * pages.entry; i < end; i += kWidth) {
      store(memory + i, load_f16(halves + i));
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
