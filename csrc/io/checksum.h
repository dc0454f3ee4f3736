// CRC-32C, over the blocks of the files that colibri writes.
#pragma once

#include <cstdint>
#include <span>

#include "core/buffer.h"

namespace colibri::io {

// Equal to the alignment of unbuffered reads, which therefore always bring whole blocks.
inline constexpr Index kChecksumBlock = 4096;

// The CRC-32C of what had the checksum `before`, followed by `content`.
std::uint32_t crc32c(ConstBytes content, std::uint32_t before = 0);

// The same by table, as on a processor without the instruction.
std::uint32_t plain_crc32c(ConstBytes content, std::uint32_t before = 0);

// `crc32c(block, seed)` for each of `sums.size()` blocks.
void block_checksums(const std::uint8_t* blocks, std::uint32_t seed, std::span<std::uint32_t> sums);

// Updates a file's `sums` for `content` being written over zeros at `offset`. A CRC is linear, so
// threads may add their pieces in any order, even within a block, and nothing is read back.
void add_to_checksums(std::span<std::uint32_t> sums, Index offset, ConstBytes content);

}  // namespace colibri::io
