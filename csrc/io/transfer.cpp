#include "io/transfer.h"

#include <algorithm>

#include "core/errors.h"
#include "cpu/instruction_sets.h"

namespace colibri::io {
namespace {

constexpr Index kLargestBounce = 4 << 20;

// A transfer's range in the file, widened to aligned bounds.
struct Widened {
  explicit Widened(const Transfer& transfer)
      : lead(transfer.offset % kReadAlignment),
        needed(lead + transfer.size),
        size(round_up(needed, kReadAlignment)) {}

  Index lead;  // bytes before the first wanted one
  Index needed;
  Index size;
};

std::vector<Transfer> pieces_of_copy(const Transfer& whole, Index limit) {
  const Index count = round_up(whole.size, limit) / limit;
  if (count <= 1) {
    return {whole};
  }
  const Index step = round_up(whole.size / count, kReadAlignment);
  std::vector<Transfer> pieces;
  for (Index done = 0; done < whole.size; done += pieces.back().size) {
    Transfer& piece = pieces.emplace_back(whole);
    piece.offset += done;
    piece.buffer_offset += done;
    piece.size =
        std::min(round_up(piece.offset + step, kReadAlignment) - piece.offset, whole.size - done);
  }
  return pieces;
}

std::vector<Transfer> pieces_of_conversion(const Transfer& whole, Index limit) {
  const auto& [stored, held, name] = *whole.conversion;
  const Index row_bytes = std::max(stored.code_row_bytes(), held.code_row_bytes());
  const Index step = std::max<Index>(1, limit / row_bytes);
  std::vector<Transfer> pieces;
  for (Index first = 0; first < held.rows; first += step) {
    const Matrix rows(whole.buffer, held.row_range(first, std::min(step, held.rows - first)));
    const Index offset = whole.offset + first * stored.code_row_bytes();
    pieces.push_back(Transfer::convert(whole.path, offset, stored.format, rows, name));
  }
  return pieces;
}

}  // namespace

Transfer Transfer::copy(std::filesystem::path path, Index offset, Index size,
                        std::shared_ptr<Buffer> buffer, Index buffer_offset, bool padded) {
  require(offset >= 0, "read", "an offset of 0 or more, got ", offset);
  buffer->check_range(buffer_offset, size);
  Transfer transfer{std::move(path), offset, size, std::move(buffer), buffer_offset, padded, {}};
  if (padded) {
    const Widened range(transfer);
    transfer.buffer->check_range(buffer_offset - range.lead, range.size);
  }
  return transfer;
}

Transfer Transfer::convert(std::filesystem::path path, Index offset, Format stored_format,
                           const Matrix& target, std::string name) {
  require(offset >= 0, "read", "an offset of 0 or more, got ", offset);
  const auto stored =
      MatrixLayout::packed(stored_format, target.layout.rows, target.layout.cols, 0);
  const Conversion conversion{stored, target.layout, std::move(name)};
  return {std::move(path), offset, stored.end(), target.buffer, 0, false, conversion};
}

std::vector<Transfer> Transfer::pieces(Index limit) const {
  return conversion ? pieces_of_conversion(*this, limit) : pieces_of_copy(*this, limit);
}

bool Courier::deliver(const Transfer& transfer, bool unbuffered) {
  File file(transfer.path.string(), unbuffered);
  const Widened range(transfer);
  if (!transfer.conversion && transfer.buffer->host() != nullptr) {
    std::uint8_t* target = transfer.buffer->host() + transfer.buffer_offset;
    if (!file.unbuffered()) {
      file.read(transfer.offset, Bytes(target, transfer.size), transfer.size);
      return false;
    }
    const Index misalignment = reinterpret_cast<std::uintptr_t>(target) % kReadAlignment;
    const bool may_widen = transfer.padded || range.size == transfer.size;
    if (may_widen && misalignment == range.lead) {
      file.read(transfer.offset - range.lead, Bytes(target - range.lead, range.size), range.needed);
      return file.unbuffered();
    }
  }

  for (const Transfer& piece : transfer.pieces(kLargestBounce)) {
    bounce(file, piece);
  }
  return file.unbuffered();
}

void Courier::bounce(File& file, const Transfer& piece) {
  const Widened range(piece);
  std::uint8_t* landing = stored_.get<std::uint8_t>(range.size);
  file.read(piece.offset - range.lead, Bytes(landing, range.size), range.needed);
  if (piece.conversion) {
    convert(piece, landing + range.lead);
  } else {
    piece.buffer->store(piece.buffer_offset, ConstBytes(landing + range.lead, piece.size));
  }
}

void Courier::convert(const Transfer& transfer, const std::uint8_t* stored) {
  const auto& [stored_layout, held, name] = *transfer.conversion;
  const auto packed = MatrixLayout::packed(held.format, held.rows, held.cols, held.group);
  const MutableMatrixView converted(converted_.get<std::uint8_t>(packed.end()), packed);
  try {
    cpu::best_kernels().convert({stored, stored_layout}, converted);
  } catch (const InputError& error) {
    throw CheckpointError(concat(transfer.path.string(), ": tensor ", name, ": ", error.what()));
  }
  transfer.buffer->store(held.codes, ConstBytes(converted.codes(0), converted.codes(held.rows)));
  transfer.buffer->store(held.scales, ConstBytes(converted.scales(0), converted.scales(held.rows)));
}

}  // namespace colibri::io
