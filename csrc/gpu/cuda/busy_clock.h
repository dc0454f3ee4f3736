// Adds up the time that a stream spends on submissions, without ever waiting for it.
#pragma once

#include <deque>
#include <vector>

#include "core/formats.h"
#include "gpu/cuda/runtime.h"

namespace colibri::gpu::cuda {

class BusyClock {
 public:
  template <typename Enqueue>
  void time(cudaStream_t stream, const Enqueue& enqueue) {
    Interval interval = take_interval();
    check(cudaEventRecord(interval.start.get(), stream), "record an event");
    enqueue();
    check(cudaEventRecord(interval.end.get(), stream), "record an event");
    collect();  // now that the GPU has something to do meanwhile
    running_.push_back(std::move(interval));
  }

  // Of the submissions that have finished.
  Index nanoseconds() {
    collect();
    return nanoseconds_;
  }

 private:
  struct Interval {
    Event start;
    Event end;
  };

  Interval take_interval() {
    if (spare_.empty()) {
      return {make_event(cudaEventDefault), make_event(cudaEventDefault)};
    }
    Interval interval = std::move(spare_.back());
    spare_.pop_back();
    return interval;
  }

  // Stops at unfinished work, or at a failure, which the next wait reports.
  void collect() {
    while (!running_.empty()) {
      Interval& oldest = running_.front();
      float milliseconds = 0;
      if (cudaEventQuery(oldest.end.get()) != cudaSuccess ||
          cudaEventElapsedTime(&milliseconds, oldest.start.get(), oldest.end.get()) !=
              cudaSuccess) {
        return;
      }
      nanoseconds_ += static_cast<Index>(milliseconds * 1e6);
      spare_.push_back(std::move(oldest));
      running_.pop_front();
    }
  }

  std::deque<Interval> running_;
  std::vector<Interval> spare_;
  Index nanoseconds_ = 0;
};

}  // namespace colibri::gpu::cuda
