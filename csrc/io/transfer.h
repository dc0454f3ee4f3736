// One read from a shard into a backend's buffer.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "core/host_buffer.h"

namespace colibri::io {

struct Transfer {
  // The bytes as they are. `padded` lets the read spill to the alignment boundaries around its
  // target, which spares an unbuffered read its copy if the target is as misaligned as the source.
  static Transfer copy(std::filesystem::path path, Index offset, Index size,
                       std::shared_ptr<Buffer> buffer, Index buffer_offset, bool padded);

  // Floats of `stored_format`, encoded as the target's format. `name` is for error messages.
  static Transfer convert(std::filesystem::path path, Index offset, Format stored_format,
                          const Matrix& target, std::string name);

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

// Carries out transfers for one thread, and keeps the memory that it needs on the way.
class Courier {
 public:
  // Returns whether the read was unbuffered.
  bool deliver(const Transfer& transfer, bool unbuffered);

 private:
  void convert(const Transfer& transfer, const std::uint8_t* stored);

  Scratch stored_;
  Scratch converted_;
};

}  // namespace colibri::io
