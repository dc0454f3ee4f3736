#include "io/drive.h"

#include <utility>

namespace colibri::io {
namespace {

// The weight that the earlier reads keep when one more ends: the speed is that of the last ten.
constexpr double kMemory = 0.9;

// A record lapses after a pause of this many reads, so retrying a slow drive costs 2% at most.
constexpr double kLapseInReads = 50;

double seconds(Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace

void Drive::begin(Index size, Clock::time_point now) {
  if (running_reads_ == 0) {
    lapsed_ = !measured(size, now);
    counted_until_ = now;
  }
  running_reads_ += 1;
  running_bytes_ += size;
}

void Drive::end(Index size, bool delivered, Clock::time_point now) {
  const Clock::duration elapsed = now - counted_until_;
  counted_until_ = now;
  busy_time_ += elapsed;
  running_reads_ -= 1;
  running_bytes_ -= size;
  if (delivered) {
    delivered_reads_ += 1;
    delivered_bytes_ += size;
    const double memory = std::exchange(lapsed_, false) ? 0 : kMemory;
    recent_bytes_ = memory * recent_bytes_ + size;
    recent_seconds_ = memory * recent_seconds_ + seconds(elapsed);
  }
}

bool Drive::measured(Index size, Clock::time_point now) const {
  if (speed() == 0) {
    return false;
  }
  return running_reads_ > 0 || seconds(now - counted_until_) < kLapseInReads * seconds_for(size);
}

}  // namespace colibri::io
