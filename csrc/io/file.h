// One open shard. Opening costs microseconds beside a read of megabytes, so files are opened for
// each read and a model of 96 shards holds no descriptors.
#pragma once

#include <string>

#include "core/buffer.h"
#include "core/errors.h"

namespace colibri::io {

// Unbuffered reads need their address, offset and length in multiples of this.
inline constexpr Index kReadAlignment = 4096;

// The bytes could not be had from this file, though a copy of it may still give them.
struct FileError : CheckpointError {
  using CheckpointError::CheckpointError;
};

class File {
 public:
  // Where the file system refuses unbuffered reads, they become buffered ones.
  File(std::string path, bool unbuffered);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  bool unbuffered() const { return unbuffered_; }

  // Fills `target` from `offset`. The file may end early, but not within the first `needed` bytes.
  void read(Index offset, Bytes target, Index needed);

 private:
  void open();

  std::string path_;
  bool unbuffered_;
  int descriptor_ = -1;
};

}  // namespace colibri::io
