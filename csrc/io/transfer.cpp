#include "io/transfer.h"

#include <algorithm>

#include "core/errors.h"
#include "cpu/instruction_sets.h"
#include "io/expand.h"

namespace colibri::io {
namespace {

using Kind = Transfer::Conversion::Kind;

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

Transfer converting(std::shared_ptr<File> file, Index offset, std::shared_ptr<Buffer> buffer,
                    const Transfer::Conversion& conversion) {
  require(offset >= 0, "read", "an offset of 0 or more, got ", offset);
  require(!conversion.held.has_gaps(), "read", "a target with no gaps between rows");
  const Index size = conversion.stored_bytes();
  return {std::move(file), offset, size, std::move(buffer), 0, false, conversion};
}

std::vector<Transfer> pieces_of_conversion(const Transfer& whole, Index limit) {
  Transfer::Conversion part = *whole.conversion;
  const MatrixLayout& held = whole.conversion->held;
  const Index row_bytes = std::max(part.stored_row_bytes, held.code_row_bytes());
  const Index step =
      round_up(std::max<Index>(1, limit / row_bytes), part.held_rows_per_stored_row());
  std::vector<Transfer> pieces;
  Index offset = whole.offset;
  for (Index first = 0; first < held.rows; first += step) {
    part.held = held.row_range(first, std::min(step, held.rows - first));
    pieces.push_back(converting(whole.file, offset, whole.buffer, part));
    offset += part.stored_bytes();
  }
  return pieces;
}

void encode(const Transfer& transfer, const std::uint8_t* stored, const MutableMatrixView& target) {
  const Transfer::Conversion& conversion = *transfer.conversion;
  const auto layout =
      MatrixLayout::packed(conversion.stored_format, target.layout.rows, target.layout.cols, 0);
  try {
    cpu::best_kernels().convert({stored, layout}, target);
  } catch (const InputError& error) {
    throw CheckpointError(
        concat(transfer.file->path().string(), ": tensor ", conversion.name, ": ", error.what()));
  }
}

}  // namespace

Transfer Transfer::copy(std::shared_ptr<File> file, Index offset, Index size,
                        std::shared_ptr<Buffer> buffer, Index buffer_offset, bool padded) {
  require(offset >= 0, "read", "an offset of 0 or more, got ", offset);
  buffer->check_range(buffer_offset, size);
  Transfer transfer{std::move(file), offset, size, std::move(buffer), buffer_offset, padded, {}};
  if (padded) {
    const Widened range(transfer);
    transfer.buffer->check_range(buffer_offset - range.lead, range.size);
  }
  return transfer;
}

Transfer Transfer::convert(std::shared_ptr<File> file, Index offset, Format stored_format,
                           const Matrix& target, std::string name) {
  const Index row_bytes =
      MatrixLayout::packed(stored_format, 1, target.layout.cols, 0).code_row_bytes();
  return converting(std::move(file), offset, target.buffer,
                    {Kind::kEncode, target.layout, row_bytes, stored_format, std::move(name)});
}

Transfer Transfer::block_scales(std::shared_ptr<File> file, Index offset, const Matrix& target) {
  require(info_of(target.layout.format).has(FormatInfo::kBlockScales), "read",
          "an FP8 target for block scales");
  return converting(std::move(file), offset, target.buffer,
                    {Kind::kBlockScales, target.layout, target.layout.scale_row_bytes()});
}

Transfer Transfer::widen(std::shared_ptr<File> file, Index offset, int bits, const Matrix& target) {
  require(bits == 2 || bits == 3, "read", "codes of 2 or 3 bits to widen, got ", bits);
  require(target.layout.format == Format::kInt4Grouped, "read",
          "an INT4_GROUPED target for widened codes");
  const Conversion conversion{.kind = Kind::kWiden,
                              .held = target.layout,
                              .stored_row_bytes = narrow_row_bytes(bits, target.layout.cols),
                              .bits = bits};
  return converting(std::move(file), offset, target.buffer, conversion);
}

Transfer Transfer::split_blocks(std::shared_ptr<File> file, Index offset, const Matrix& target) {
  const MatrixLayout& held = target.layout;
  require_split_blocks(held);
  return converting(std::move(file), offset, target.buffer,
                    {Kind::kSplit, held, held.code_row_bytes() + held.scale_row_bytes()});
}

std::vector<Transfer> Transfer::pieces(Index limit) const {
  return conversion ? pieces_of_conversion(*this, limit) : pieces_of_copy(*this, limit);
}

bool Courier::deliver(const Transfer& transfer, bool unbuffered) {
  File& file = *transfer.file;
  unbuffered = unbuffered && file.offers_unbuffered();
  const Widened range(transfer);
  if (!transfer.conversion && transfer.buffer->host() != nullptr) {
    std::uint8_t* target = transfer.buffer->host() + transfer.buffer_offset;
    if (!unbuffered) {
      return file.read(transfer.offset, Bytes(target, transfer.size), transfer.size, false);
    }
    const Index misalignment = reinterpret_cast<std::uintptr_t>(target) % kReadAlignment;
    const bool may_widen = transfer.padded || range.size == transfer.size;
    if (may_widen && misalignment == range.lead) {
      const Bytes widened(target - range.lead, range.size);
      return file.read(transfer.offset - range.lead, widened, range.needed, true);
    }
  }

  for (const Transfer& piece : transfer.pieces(kLargestBounce)) {
    unbuffered = bounce(piece, unbuffered);
  }
  return unbuffered;
}

bool Courier::bounce(const Transfer& piece, bool unbuffered) {
  const Widened range(piece);
  std::uint8_t* landing = stored_.get<std::uint8_t>(range.size);
  unbuffered = piece.file->read(piece.offset - range.lead, Bytes(landing, range.size), range.needed,
                                unbuffered);
  if (piece.conversion) {
    convert(piece, landing + range.lead);
  } else {
    piece.buffer->store(piece.buffer_offset, ConstBytes(landing + range.lead, piece.size));
  }
  return unbuffered;
}

void Courier::convert(const Transfer& transfer, const std::uint8_t* stored) {
  const Transfer::Conversion& conversion = *transfer.conversion;
  const MatrixLayout& held = conversion.held;
  const auto packed = MatrixLayout::packed(held.format, held.rows, held.cols, held.group);
  std::uint8_t* host = transfer.buffer->host();
  const MutableMatrixView result =
      host != nullptr ? MutableMatrixView(host, held)
                      : MutableMatrixView(converted_.get<std::uint8_t>(packed.end()), packed);
  switch (conversion.kind) {
    case Kind::kEncode:
      encode(transfer, stored, result);
      break;
    case Kind::kBlockScales:
      repeat_block_scales(stored, result);
      break;
    case Kind::kWiden:
      widen_codes(stored, conversion.bits, result);
      break;
    case Kind::kSplit:
      split_blocks(stored, result);
      break;
  }
  if (host != nullptr) {
    return;
  }
  if (conversion.kind != Kind::kBlockScales) {
    transfer.buffer->store(held.codes, ConstBytes(result.codes(0), result.codes(held.rows)));
  }
  if (conversion.kind != Kind::kWiden) {
    transfer.buffer->store(held.scales, ConstBytes(result.scales(0), result.scales(held.rows)));
  }
}

}  // namespace colibri::io
