// Runs launches on a backend's stream, in portions that a driver's watchdog will not end.
#pragma once

#include "gpu/vulkan/dispatches.h"

namespace colibri::gpu::vulkan {

// Launches, and their command buffers. Those are recorded again only if the GPU turns out to be so
// much faster or slower that other portions suit it.
struct Replay {
  struct Part {
    Portion portion;
    Commands commands;
    std::shared_ptr<const Dispatches> dispatches;
  };

  std::shared_ptr<const Dispatches> dispatches;
  std::vector<std::shared_ptr<const Part>> parts;
  double predicted_seconds = 0;  // when the parts were cut
};

// To be used by one thread at a time.
class Runner {
 public:
  explicit Runner(const std::shared_ptr<Context>& context);

  Copier& copier() { return copier_; }
  Stream& stream() { return copier_.stream(); }

  // Each part is one submission, and the first takes along the uploads before it.
  void run(Replay& replay);

  Counters counters() const;

 private:
  double predict(const Replay& replay) const;
  void cut(Replay& replay);
  void submit(const std::shared_ptr<const Replay::Part>& part);
  void read_clock(std::uint32_t query, const Portion& portion);

  std::shared_ptr<Context> context_;
  Pacer pacer_;
  Owned<VkQueryPool> timestamps_;          // a ring of pairs; null if the GPU has no clock
  std::vector<std::uint64_t> pair_users_;  // the last submission of each
  Index parts_run_ = 0;
  Index parts_recorded_ = 0;
  Index barriers_recorded_ = 0;
  double busy_nanoseconds_ = 0;
  Copier copier_;  // last, so that it waits before the rest is freed
};

}  // namespace colibri::gpu::vulkan
