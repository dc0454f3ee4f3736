#include "io/schedule.h"

#include <algorithm>
#include <limits>

#include "core/errors.h"

namespace colibri::io {
namespace {

// One read keeps the drive busy while the thread of the other turns around.
constexpr int kLeastReadsAtOnce = 2;

// Drives share a transfer in pieces of about this size, so that they end together even when a
// layer misses one expert. On a single drive, cutting a read only slows it.
constexpr Index kSharedPiece = 2 << 20;

const Copy* copy_on(const Copies& copies, int drive) {
  const auto found = std::ranges::find(copies, drive, &Copy::drive);
  return found == copies.end() ? nullptr : &*found;
}

bool on_several_drives(const Copies* copies) {
  const auto elsewhere = [&](const Copy& copy) { return copy.drive != copies->front().drive; };
  return copies != nullptr && std::ranges::any_of(*copies, elsewhere);
}

bool lies_on(const Read& read, int drive) {
  return read.copies != nullptr ? copy_on(*read.copies, drive) != nullptr : drive == 0;
}

}  // namespace

void Schedule::Queue::push_back(Read read) {
  bytes += read.transfer.size;
  reads.push_back(std::move(read));
}

std::vector<Read> Schedule::Queue::extract(const std::function<bool(const Job&)>& matches) {
  std::vector<Read> extracted;
  for (auto read = reads.begin(); read != reads.end();) {
    if (matches(*read->job)) {
      bytes -= read->transfer.size;
      extracted.push_back(std::move(*read));
      read = reads.erase(read);
    } else {
      ++read;
    }
  }
  return extracted;
}

Schedule::Schedule(const std::vector<Copies>& shards, Index depth) : depth_(depth), drives_(1) {
  for (const Copies& copies : shards) {
    require(!copies.empty(), "reader", "at least one copy of each shard");
    for (const Copy& copy : copies) {
      require(copy.drive >= 0, "reader", "drives numbered from 0, got ", copy.drive);
      drives_.resize(std::max<std::size_t>(drives_.size(), copy.drive + std::size_t{1}));
    }
    shards_[copies.front().file->path()] = copies;
  }
}

bool Schedule::idle() const {
  return std::ranges::all_of(drives_,
                             [](const Drive& drive) { return drive.running_reads() == 0; });
}

void Schedule::add(Index ticket, const std::vector<Transfer>& transfers, bool background) {
  const auto job = std::make_shared<Job>(Job{ticket, background});
  for (const Transfer& transfer : transfers) {
    const auto shard = shards_.find(transfer.file->path());
    Copies* copies = shard == shards_.end() ? nullptr : &shard->second;
    auto pieces = on_several_drives(copies) ? transfer.pieces(kSharedPiece) : std::vector{transfer};
    for (Transfer& piece : pieces) {
      queue_of(*job).push_back({job, std::move(piece), copies});
      job->reads_left += 1;
    }
  }
}

void Schedule::promote(Index ticket) {
  for (Read& read : background_.extract([&](const Job& job) { return job.ticket == ticket; })) {
    read.job->background = false;
    demand_.push_back(std::move(read));
  }
}

bool Schedule::withdraw(Index ticket) {
  const auto matches = [&](const Job& job) { return job.ticket == ticket && !job.started; };
  return !background_.extract(matches).empty() || !demand_.extract(matches).empty();
}

void Schedule::drop_waiting() {
  demand_ = {};
  background_ = {};
}

std::optional<Read> Schedule::take(int drive) {
  Drive& own = drives_[drive];
  if (own.running_reads() >= kLeastReadsAtOnce && own.running_bytes() >= depth_) {
    return std::nullopt;
  }
  Queue& queue = demand_.reads.empty() ? background_ : demand_;
  const auto chosen = std::ranges::find_if(queue.reads, [&](const Read& read) {
    return lies_on(read, drive) && would_not_delay(read, drive, queue.bytes);
  });
  if (chosen == queue.reads.end()) {
    return std::nullopt;
  }
  Read read = std::move(*chosen);
  queue.reads.erase(chosen);
  queue.bytes -= read.transfer.size;
  if (read.copies != nullptr) {
    read.transfer.file = copy_on(*read.copies, drive)->file;
  }
  read.job->started = true;
  own.begin(read.transfer.size, Clock::now());
  return read;
}

// A drive leaves a read alone if the others would be done with all that waits before it was done
// with that one. The drive that would deliver it first never declines, so no read is stranded.
bool Schedule::would_not_delay(const Read& read, int drive, Index waiting_bytes) const {
  if (!on_several_drives(read.copies)) {
    return true;
  }
  const Drive& own = drives_[drive];
  const Index size = read.transfer.size;
  if (!own.measured(size, Clock::now())) {
    return own.running_reads() == 0;  // one read, to measure it by
  }
  double speed_of_others = 0;
  double bytes_for_others = waiting_bytes;
  double soonest_elsewhere = std::numeric_limits<double>::infinity();
  for (int index = 0; index < drive_count(); ++index) {
    const Drive& other = drives_[index];
    if (index != drive && lies_on(read, index) && other.speed() > 0) {
      speed_of_others += other.speed();
      bytes_for_others += other.running_bytes();
      soonest_elsewhere = std::min(soonest_elsewhere, other.seconds_for(size));
    }
  }
  const double seconds = own.seconds_for(size);
  return seconds <= soonest_elsewhere || seconds * speed_of_others <= bytes_for_others;
}

bool Schedule::finish(const Read& read, int drive) {
  drives_[drive].end(read.transfer.size, true, Clock::now());
  return --read.job->reads_left == 0;
}

void Schedule::fail(const Read& read, int drive) {
  drives_[drive].end(read.transfer.size, false, Clock::now());
}

bool Schedule::retry_elsewhere(Read read, int drive) {
  const Copy failed{read.transfer.file, drive};
  const auto is_failed = [&](const Copy& copy) { return copy == failed; };
  // The last copy stays, so that a request after its repair succeeds.
  if (read.copies == nullptr || std::ranges::all_of(*read.copies, is_failed)) {
    return false;
  }
  dropped_copies_ += std::erase(*read.copies, failed);
  Queue& queue = queue_of(*read.job);
  queue.bytes += read.transfer.size;
  queue.reads.push_front(std::move(read));
  return true;
}

Counters Schedule::counters() const {
  Counters counters{{"dropped_copies", dropped_copies_}};
  for (int index = 0; index < drive_count(); ++index) {
    const Drive& drive = drives_[index];
    counters["disk_bytes"] += drive.delivered_bytes();
    counters["disk_reads"] += drive.delivered_reads();
    counters[concat("drive", index, "_bytes")] = drive.delivered_bytes();
    counters[concat("drive", index, "_reads")] = drive.delivered_reads();
    counters[concat("drive", index, "_busy_us")] = drive.busy_time() / std::chrono::microseconds(1);
  }
  return counters;
}

}  // namespace colibri::io
