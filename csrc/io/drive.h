// What one drive is reading, and how fast it has lately been.
#pragma once

#include <chrono>

#include "core/numbers.h"

namespace colibri::io {

using Clock = std::chrono::steady_clock;

class Drive {
 public:
  void begin(Index size, Clock::time_point now);
  void end(Index size, bool delivered, Clock::time_point now);

  // Whether the speed tells how long a read would take now. A drive that was passed over for
  // being slow loses its record in time, and so gets to show that it has recovered.
  bool measured(Index size, Clock::time_point now) const;

  // Bytes a second while it had work, all its readers together. Zero before the first read ends.
  double speed() const { return recent_seconds_ > 0 ? recent_bytes_ / recent_seconds_ : 0; }

  // Until it would have delivered its running reads and `size` bytes more.
  double seconds_for(Index size) const { return (running_bytes_ + size) / speed(); }

  int running_reads() const { return running_reads_; }
  Index running_bytes() const { return running_bytes_; }
  Index delivered_reads() const { return delivered_reads_; }
  Index delivered_bytes() const { return delivered_bytes_; }
  Clock::duration busy_time() const { return busy_time_; }

 private:
  int running_reads_ = 0;
  Index running_bytes_ = 0;
  Index delivered_reads_ = 0;
  Index delivered_bytes_ = 0;
  Clock::duration busy_time_{};
  Clock::time_point counted_until_;  // the end of the latest read, or of the latest pause
  double recent_bytes_ = 0;
  double recent_seconds_ = 0;
  bool lapsed_ = false;  // the old speed stands only until the next read ends
};

}  // namespace colibri::io
