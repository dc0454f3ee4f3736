// A file of weights, held open from its header on, so that what becomes of its name does not
// matter. A read gives the bytes that the file had when it was opened, or throws.
#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/buffer.h"
#include "core/errors.h"
#include "io/range_set.h"
#include "io/write_watch.h"

namespace colibri::io {

// Unbuffered reads need their address, offset and length in multiples of this.
inline constexpr Index kReadAlignment = 4096;

// The bytes could not be had from this file, though a copy of it may still give them.
struct FileError : CheckpointError {
  using CheckpointError::CheckpointError;
};

// Several threads may read at once.
class File : public std::enable_shared_from_this<File> {
 public:
  struct Status {
    std::uint64_t device;
    std::uint64_t inode;
    Index size;
    Index mtime_ns;
    Index ctime_ns;
    Index links;
    Index mode;

    bool operator==(const Status&) const = default;
  };

  explicit File(std::filesystem::path path, std::shared_ptr<WriteWatch> watch = nullptr);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::filesystem::path& path() const { return path_; }
  const Status& opened() const { return opened_; }
  int descriptor() const { return descriptor_; }
  bool has_failed() const { return has_failed_; }

  // Holds later reads to the checksums at `table`, one for each block before it. They then decide
  // alone whether the bytes are right. No read may be under way.
  void expect_checksums(Index table, std::uint32_t seed);
  std::optional<std::uint32_t> checksum_seed() const { return seed_; }
  Index checked_bytes() const { return table_; }  // zero without checksums

  // Whether the file system, and the limit on descriptors, allow unbuffered reads just now.
  bool offers_unbuffered();

  // Fills `target` from `offset`. The file may end early, but not within the first `needed` bytes.
  // Returns whether the read was unbuffered: one that is refused becomes a buffered one.
  bool read(Index offset, Bytes target, Index needed, bool unbuffered);

 private:
  Index fetch(Index offset, Bytes target, Index needed, bool& unbuffered);
  void fetch_buffered(Index offset, Bytes target);
  void read_checked(Index offset, Bytes target, Index needed, bool& unbuffered);
  void verify(Index offset, ConstBytes content, const std::uint32_t* expected);
  bool was_written();
  Status status();
  [[noreturn]] void fail(const std::string& message);

  const std::filesystem::path path_;
  const std::shared_ptr<WriteWatch> watch_;
  int descriptor_ = -1;
  int watch_key_ = -1;
  Status opened_{};
  std::atomic<bool> has_failed_ = false;

  std::mutex opening_;
  std::atomic<int> unbuffered_descriptor_ = -1;

  std::optional<std::uint32_t> seed_;
  Index table_ = 0;
  RangeSet verified_;  // blocks; it counts only while the file's status is as it was opened
};

}  // namespace colibri::io
