// One read from a shard into a backend's buffer.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/host_buffer.h"
#include "io/file.h"

namespace colibri::io {

struct Transfer {
  // The bytes as they are. `padded` lets the read spill to the alignment boundaries around its
  // target, which spares an unbuffered read its copy if the target is as misaligned as the source.
  static Transfer copy(std::filesystem::path path, Index offset, Index size,
                       std::shared_ptr<Buffer> buffer, Index buffer_offset, bool padded);

  // Floats of `stored_format`, encoded as the target's format. `name` is for error messages.
  static Transfer convert(std::filesystem::path path, Index offset, Format stored_format,
                          const Matrix& target, std::string name);

  // The same work as transfers of about `limit` bytes at most. Copies are cut at aligned offsets,
  // so that no piece spills into another, and conversions between rows.
  std::vector<Transfer> pieces(Index limit) const;

  struct Conversion {
    MatrixLayout stored;
    MatrixLayout held;
    std::string name;
  };

  std::filesystem::path path;
  Index offset;
  Index size;
  std::shared_ptr<Buffer> buffer;
  Index buffer_offset;
  bool padded;
  std::optional<Conversion> conversion;
};

// Carries out transfers for one thread, and keeps the memory that it needs on the way: a few
// megabytes, whatever their size.
class Courier {
 public:
  // Returns whether the read was unbuffered.
  bool deliver(const Transfer& transfer, bool unbuffered);

 private:
  void bounce(File& file, const Transfer& piece);
  void convert(const Transfer& transfer, const std::uint8_t* stored);

  Scratch stored_;
  Scratch converted_;
};

}  // namespace colibri::io
