// Keeps buffers wired between command buffers. macOS otherwise unwires them after about a second
// without GPU work, which is less than a streamed token may wait for its drive.
#pragma once

#import <Metal/Metal.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace colibri::gpu::metal {

// Any thread may use it. Before macOS 15 it does nothing.
//
// A set tracks no hazards, so an encoder must still name the buffers that it reaches by address.
class Residency {
 public:
  using Clock = std::chrono::steady_clock;

  // The system drops a set that is idle, so it is asked for again at each `beat`. That stops
  // `patience` after the last work, and other programs can then have the memory.
  explicit Residency(id<MTLDevice> device, Clock::duration beat = std::chrono::milliseconds(200),
                     Clock::duration patience = std::chrono::minutes(3));
  ~Residency();

  bool is_supported() const { return set_ != nil; }

  void add(id<MTLBuffer> buffer);
  void remove(id<MTLBuffer> buffer);

  // Call before committing a command buffer.
  void note_work();

 private:
  enum class Change { kAdd, kRemove, kRequest, kEnd };

  void apply(Change change, id<MTLBuffer> buffer = nil);
  void keep_alive();

  const Clock::duration beat_;
  const Clock::duration patience_;
  id set_ = nil;      // an MTLResidencySet, which an older SDK cannot name
  std::mutex mutex_;  // guards the set and the rest
  std::condition_variable woken_;
  Clock::time_point last_work_;
  bool has_additions_ = false;
  bool is_held_ = false;
  bool is_closing_ = false;
  std::thread keeper_;
};

}  // namespace colibri::gpu::metal
