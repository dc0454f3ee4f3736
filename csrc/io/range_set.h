// A set of numbers that come in long runs. Several threads may use it at once.
#pragma once

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>

#include "core/numbers.h"

namespace colibri::io {

class RangeSet {
 public:
  bool contains(Index first, Index end) const {
    const std::lock_guard lock(mutex_);
    const auto after = ends_.upper_bound(first);
    return after != ends_.begin() && std::prev(after)->second >= end;
  }

  void add(Index first, Index end) {
    const std::lock_guard lock(mutex_);
    auto run = ends_.upper_bound(first);
    if (run != ends_.begin() && std::prev(run)->second >= first) {
      first = (--run)->first;
    }
    for (; run != ends_.end() && run->first <= end; run = ends_.erase(run)) {
      end = std::max(end, run->second);
    }
    ends_[first] = end;
  }

 private:
  mutable std::mutex mutex_;
  std::map<Index, Index> ends_;  // of runs that do not touch, by their first number
};

}  // namespace colibri::io
