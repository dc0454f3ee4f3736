#include "io/checksum.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/errors.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace colibri::io {
namespace {

constexpr std::uint32_t kPolynomial = 0x82F63B78;  // Castagnoli's, reflected

// The instruction's result comes three cycles late, so several blocks are summed side by side.
constexpr Index kLanes = 4;

constexpr std::array<std::uint32_t, 256> kByteTable = [] {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) {
      table[byte] = (table[byte] >> 1) ^ (table[byte] & 1 ? kPolynomial : 0);
    }
  }
  return table;
}();

bool has_instruction() {
#if defined(__x86_64__)
  static const bool kPresent = __builtin_cpu_supports("sse4.2");
#elif defined(__linux__)
  static const bool kPresent = getauxval(AT_HWCAP) & HWCAP_CRC32;
#else
  static const bool kPresent = true;  // every Mac with an arm64 processor
#endif
  return kPresent;
}

// Takes in eight bytes. In assembly, so that this file needs no flags for an instruction set.
inline std::uint64_t advance(std::uint64_t state, const std::uint8_t* bytes) {
  std::uint64_t word;
  std::memcpy(&word, bytes, sizeof(word));
#if defined(__x86_64__)
  asm volatile("crc32q %1, %0" : "+r"(state) : "r"(word));
#else
  asm volatile(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(state) : "r"(word));
#endif
  return state;
}

}  // namespace

std::uint32_t plain_crc32c(ConstBytes content, std::uint32_t before) {
  std::uint32_t state = ~before;
  for (const std::uint8_t byte : content) {
    state = (state >> 8) ^ kByteTable[(state ^ byte) & 0xFF];
  }
  return ~state;
}

std::uint32_t crc32c(ConstBytes content, std::uint32_t before) {
  const std::size_t in_words = has_instruction() ? content.size() / 8 * 8 : 0;
  std::uint64_t state = ~before;
  for (std::size_t done = 0; done < in_words; done += 8) {
    state = advance(state, content.data() + done);
  }
  return plain_crc32c(content.subspan(in_words), ~static_cast<std::uint32_t>(state));
}

void block_checksums(const std::uint8_t* blocks, std::uint32_t seed,
                     std::span<std::uint32_t> sums) {
  const Index in_lanes = has_instruction() ? std::ssize(sums) / kLanes * kLanes : 0;
  for (Index first = 0; first < in_lanes; first += kLanes) {
    const std::uint8_t* start = blocks + first * kChecksumBlock;
    std::uint64_t states[kLanes];
    std::fill_n(states, kLanes, ~seed);
    for (Index done = 0; done < kChecksumBlock; done += 8) {
      for (Index lane = 0; lane < kLanes; ++lane) {
        states[lane] = advance(states[lane], start + lane * kChecksumBlock + done);
      }
    }
    for (Index lane = 0; lane < kLanes; ++lane) {
      sums[first + lane] = ~static_cast<std::uint32_t>(states[lane]);
    }
  }
  for (Index block = in_lanes; block < std::ssize(sums); ++block) {
    sums[block] = crc32c(ConstBytes(blocks + block * kChecksumBlock, kChecksumBlock), seed);
  }
}

void add_to_checksums(std::span<std::uint32_t> sums, Index offset, ConstBytes content) {
  const Index covered = std::ssize(sums) * kChecksumBlock;
  require(offset >= 0 && offset <= covered - std::ssize(content), "checksums",
          "content within the ", covered, " bytes that they cover");
  // This seed starts from a state of zero, which leaves the part that is linear in the content.
  constexpr std::uint32_t kLinear = ~std::uint32_t{0};
  while (!content.empty()) {
    std::array<std::uint32_t, 4 * kLanes> parts;
    const Index lead = offset % kChecksumBlock;
    Index count = std::min<Index>(parts.size(), content.size() / kChecksumBlock);
    Index size = count * kChecksumBlock;
    if (lead == 0 && count > 0) {
      block_checksums(content.data(), kLinear, std::span(parts).first(count));
    } else {
      std::array<std::uint8_t, kChecksumBlock> block{};
      count = 1;
      size = std::min<Index>(content.size(), kChecksumBlock - lead);
      std::copy_n(content.data(), size, block.data() + lead);
      parts[0] = crc32c(block, kLinear);
    }
    for (Index index = 0; index < count; ++index) {
      __atomic_fetch_xor(&sums[offset / kChecksumBlock + index], ~parts[index], __ATOMIC_RELAXED);
    }
    offset += size;
    content = content.subspan(size);
  }
}

}  // namespace colibri::io
