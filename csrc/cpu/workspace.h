// What the CPU's kernels work with besides their operands.
#pragma once

#include <algorithm>
#include <map>
#include <string_view>
#include <vector>

#include "core/host_buffer.h"
#include "cpu/thread_pool.h"

namespace colibri::cpu {

struct Workspace {
  Workspace(int threads, bool exact) : exact(exact), pool(threads), per_thread(threads) {}

  // Calls body(row, thread) for each row, in tasks big enough to be worth sharing out.
  template <typename Body>
  void for_rows(Index rows, Index elements_per_row, const Body& body) {
    constexpr Index kTaskElements = 8192;
    const Index step = ceil_div(kTaskElements, elements_per_row);
    pool.for_each(ceil_div(rows, step), [&](Index task, int thread) {
      for (Index row = task * step; row < std::min(rows, (task + 1) * step); ++row) {
        body(row, thread);
      }
    });
  }

  const bool exact;
  bool steady = false;  // of the program that is running, as is the next
  bool as_alone = false;
  ThreadPool pool;
  std::vector<Scratch> per_thread;
  Scratch prepared_inputs;
  Scratch expert_hidden;
  Scratch selected_entries;
  std::map<Index, std::vector<float>> rotation_factors;  // by number of columns
  std::map<std::string_view, Index> kernel_uses;
};

}  // namespace colibri::cpu
