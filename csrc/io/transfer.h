// One read from a shard into a backend's buffer.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/host_buffer.h"
#include "io/file.h"

namespace colibri::io {

struct Transfer {
  // The bytes as they are. `padded` lets the read spill to the alignment boundaries around its
  // target, which spares an unbuffered read its copy if the target is as misaligned as the source.
  static Transfer copy(std::shared_ptr<File> file, Index offset, Index size,
                       std::shared_ptr<Buffer> buffer, Index buffer_offset, bool padded);

  // Floats of `stored_format`, encoded as the target's format. `name` is for error messages.
  static Transfer convert(std::shared_ptr<File> file, Index offset, Format stored_format,
                          const Matrix& target, std::string name);

  // FP8's scales, one for each block of 128 by 128, repeated for each row of the target. Its row 0
  // must start a block.
  static Transfer block_scales(std::shared_ptr<File> file, Index offset, const Matrix& target);

  // The codes of format 3 (2 bits) or 5 (3 bits), as the target's nibbles. Its scales are left
  // alone.
  static Transfer widen(std::shared_ptr<File> file, Index offset, int bits, const Matrix& target);

  // GGUF's blocks, whose codes and scales go to the target's two planes.
  static Transfer split_blocks(std::shared_ptr<File> file, Index offset, const Matrix& target);

  // The same work as transfers of about `limit` bytes at most. Copies are cut at aligned offsets,
  // so that no piece spills into another, and conversions between rows.
  std::vector<Transfer> pieces(Index limit) const;

  struct Conversion {
    enum class Kind { kEncode, kBlockScales, kWiden, kSplit };

    Index held_rows_per_stored_row() const { return kind == Kind::kBlockScales ? held.group : 1; }
    Index stored_bytes() const {
      return ceil_div(held.rows, held_rows_per_stored_row()) * stored_row_bytes;
    }

    Kind kind;
    MatrixLayout held;
    Index stored_row_bytes;
    Format stored_format = Format::kF32;  // for kEncode, as is the name
    std::string name = {};
    int bits = 0;  // for kWiden
  };

  std::shared_ptr<File> file;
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
  bool bounce(const Transfer& piece, bool unbuffered);
  void convert(const Transfer& transfer, const std::uint8_t* stored);

  Scratch stored_;
  Scratch converted_;
};

}  // namespace colibri::io
