// Decides which drive makes which read, and when. It does no I/O and takes no lock.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "core/backend.h"
#include "io/drive.h"
#include "io/transfer.h"

namespace colibri::io {

struct Copy {
  std::shared_ptr<File> file;
  int drive;  // numbered from 0

  bool operator==(const Copy&) const = default;
};

// Files with equal content. Transfers name the first.
using Copies = std::vector<Copy>;

struct Job {
  Index ticket;
  bool background;
  bool started = false;
  Index reads_left = 0;
};

struct Read {
  std::shared_ptr<Job> job;
  Transfer transfer;  // once taken, its file is the chosen copy
  Copies* copies;     // those that have not failed; null for a file that was not declared
};

class Schedule {
 public:
  // A drive with `depth` bytes under way, in two reads or more, is given no further read.
  // Files that are not among `shards` count as lying on drive 0.
  Schedule(const std::vector<Copies>& shards, Index depth);

  int drive_count() const { return static_cast<int>(drives_.size()); }
  bool idle() const;  // no read is running

  void add(Index ticket, const std::vector<Transfer>& transfers, bool background);
  void promote(Index ticket);
  bool withdraw(Index ticket);
  void drop_waiting();

  // The read that `drive` should start now, if any. `finish` or `fail` must follow.
  std::optional<Read> take(int drive);

  // Returns whether that completes the job.
  bool finish(const Read& read, int drive);
  void fail(const Read& read, int drive);

  // After `fail`: drops the copy and queues the read again, unless there is no other copy.
  bool retry_elsewhere(Read read, int drive);

  Counters counters() const;

 private:
  struct Queue {
    std::deque<Read> reads;
    Index bytes = 0;

    void push_back(Read read);
    std::vector<Read> extract(const std::function<bool(const Job&)>& matches);
  };

  Queue& queue_of(const Job& job) { return job.background ? background_ : demand_; }
  bool would_not_delay(const Read& read, int drive, Index waiting_bytes) const;

  const Index depth_;
  std::map<std::filesystem::path, Copies> shards_;
  std::vector<Drive> drives_;
  Queue demand_;
  Queue background_;
  Index dropped_copies_ = 0;
};

}  // namespace colibri::io
