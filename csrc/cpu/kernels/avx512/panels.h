// The order in which the many-input kernels take a task's weights.
//
// A panel is 32 rows by a span of groups: unpacked, it fits in the first-level cache, where it
// meets every input. A slab is as many spans of all inputs as stay in the second-level cache while
// every row of the task passes. Sums wait in scratch memory between spans.
#pragma once

#include "cpu/kernels/avx512/groups.h"

namespace colibri::cpu::COLIBRI_ISA {

inline constexpr Index kPanelRows = 32;
inline constexpr Index kSlabBytes = 512 << 10;
// Each task fetches all inputs from the shared cache, which is slow, so it should have many rows.
inline constexpr Index kPanelTaskRows = 256;

struct Panel {
  Index first_row;
  Index first_group;
  Index groups;
};

class PanelOrder {
 public:
  // `group_bytes` is what one group of one prepared input takes.
  PanelOrder(const ProductTask& task, Index group_bytes)
      : task_(task), groups_(task.weights.layout.cols / kScaleGroup) {
    const Index slabs = ceil_div(groups_ * group_bytes * std::ssize(task.outputs), kSlabBytes);
    slab_groups_ = round_up(ceil_div(groups_, slabs), kSpanGroups);
  }

  Index slab_groups() const { return slab_groups_; }
  Panel first() const { return at(task_.first, 0); }
  bool has(const Panel& panel) const { return panel.first_row < task_.end; }
  bool ends_rows(const Panel& panel) const { return panel.first_group + panel.groups == groups_; }

  // After the task's last panel comes the first of the next task.
  Panel after(const Panel& panel) const {
    const Index slab = panel.first_group / slab_groups_ * slab_groups_;
    const Index slab_end = std::min(slab + slab_groups_, groups_);
    if (panel.first_group + panel.groups < slab_end) {
      return at(panel.first_row, panel.first_group + panel.groups);
    }
    if (panel.first_row + kPanelRows < task_.end) {
      return at(panel.first_row + kPanelRows, slab);
    }
    return slab_end < groups_ ? at(task_.first, slab_end) : at(task_.end, 0);
  }

 private:
  Panel at(Index row, Index group) const {
    return {row, group, std::min(kSpanGroups, groups_ - group)};
  }

  const ProductTask& task_;
  Index groups_;
  Index slab_groups_;
};

// Asks for a panel's stored weights a row at a time, so that the waiting hides behind arithmetic.
class PanelPrefetch {
 public:
  PanelPrefetch(const MatrixView& weights, const Panel& panel)
      : weights_(weights),
        row_(panel.first_row),
        end_(std::min(panel.first_row + kPanelRows, weights.layout.rows)),
        code_offset_(panel.first_group * group_code_bytes(weights.layout.format)),
        code_bytes_(panel.groups * group_code_bytes(weights.layout.format)),
        scale_offset_(scale_offset(weights, panel.first_group)) {}

  void step() {
    if (row_ < end_) {
      for (Index line = 0; line < code_bytes_; line += kLineBytes) {
        prefetch(weights_.codes(row_) + code_offset_ + line);
      }
      prefetch(weights_.scales(row_) + scale_offset_);
      ++row_;
    }
  }

  void finish() {
    while (row_ < end_) {
      step();
    }
  }

 private:
  const MatrixView& weights_;
  Index row_;
  Index end_;
  Index code_offset_;
  Index code_bytes_;
  Index scale_offset_;
};

// Stores an input's results for 16 weight rows, less any past the task's end.
inline void store_results(const ProductTask& task, Index input, Index first_row, Wide results) {
  if (first_row < task.end) {
    const __mmask16 rows = first_lanes(std::min(kWideLanes, task.end - first_row));
    _mm512_mask_storeu_ps(task.outputs[input] + first_row, rows, results);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
