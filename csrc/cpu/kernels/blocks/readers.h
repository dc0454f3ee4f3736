// A reader for each format that stores its codes as fields of bits. docs/formats.md has the
// layouts.
//
// `codes(stored, col)` gives a vector's worth from `col`, which is a constant once loops unroll.
#pragma once

#include "cpu/kernels/blocks/chunk.h"

namespace colibri::cpu::COLIBRI_ISA::blocks {

// GGUF packs codes in runs of kRun bytes, `stride` apart. The lowest kBits of a run's bytes are
// kRun columns, the next bits are the next columns, and so on. They come back kPlace bits up.
template <int kRun, int kBits, int kPlace = 0>
[[gnu::always_inline]] inline Codes fields(const std::uint8_t* runs, int col, int stride = kRun) {
  constexpr int kPerByte = 8 / kBits;
  const std::uint8_t* run = runs + col / (kRun * kPerByte) * stride;
  Codes bytes;
  if constexpr (kRun < kBytes) {
    bytes = twice<kRun>(run, run + stride);
  } else {
    bytes = load<Codes>(run + col % kRun);
  }
  const auto shifts = from_lanes<Codes>(
      [&](int lane) { return static_cast<uint>((col + 4 * lane) / kRun % kPerByte * kBits); });
  return (bytes >> shifts << kPlace) & (((1u << kBits) - 1) * kEachByte << kPlace);
}

inline Floats bytes_as_floats(ulong bytes) {
  return to_floats(load_int8(&bytes));
}

inline Floats splat_half(const std::uint8_t* half) {
  using Eight = std::uint16_t __attribute__((vector_size(16)));
  const Eight repeated = Eight{} + load<std::uint16_t>(half);
  return load_f16(&repeated);
}

// The low and the high nibble of each of four bytes, in turn.
inline Floats nibbles_as_floats(uint word) {
  return to_floats(Ints((word >> Words{0, 4, 8, 12, 16, 20, 24, 28}) & 15));
}

// IQ4's levels, plus 128. The format fixes them: they are from ggml (MIT licence, the ggml
// authors).
inline constexpr std::uint8_t kIq4Levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                129, 141, 153, 166, 181, 197, 217, 241};

template <Format kFormat>
struct Reader;

// Blocks of 32: perhaps a scale and an offset, perhaps a word of fifth bits, and then nibbles.
template <bool kOffsets, bool kFifthBits>
struct SmallBlocks {
  static constexpr int kFifthBitsAt = kOffsets ? 4 : 0;
  static constexpr int kNibblesAt = kFifthBitsAt + (kFifthBits ? 4 : 0);
  static constexpr int kBlockBytes = kNibblesAt + 16;
  static constexpr Shape kShape{kOffsets ? 0 : 16, kFifthBits ? 31 : 15, 1, kOffsets};

  [[gnu::always_inline]] static Codes codes(const Stored& stored, int col) {
    const Codes nibbles = fields<16, 4>(stored.codes + kNibblesAt, col, kBlockBytes);
    if constexpr (!kFifthBits) {
      return nibbles;
    }
    const auto words = from_lanes<Codes>([&](int lane) {
      return load<uint>(stored.codes + (col + 4 * lane) / 32 * kBlockBytes + kFifthBitsAt);
    });
    const auto shifts = from_lanes<Codes>([&](int lane) { return uint(col + 4 * lane) % 32; });
    // The product takes each of a lane's four bits to a byte of its own.
    return nibbles | ((words >> shifts & 15) * 0x02040810 & 16 * kEachByte);
  }

  static Factors factors(const Stored& stored) {
    if constexpr (!kOffsets) {
      return {{load_f16(stored.scales)}, {}};
    }
    std::uint16_t halves[2][kWidth];
    for (int block = 0; block < kWidth; ++block) {
      halves[0][block] = load<std::uint16_t>(stored.codes + block * kBlockBytes);
      halves[1][block] = load<std::uint16_t>(stored.codes + block * kBlockBytes + 2);
    }
    return {{load_f16(halves[0])}, {load_f16(halves[1])}};
  }
};

template <>
struct Reader<Format::kQ4_1> : SmallBlocks<true, false> {};
template <>
struct Reader<Format::kQ5_0> : SmallBlocks<false, true> {};
template <>
struct Reader<Format::kQ5_1> : SmallBlocks<true, true> {};

template <>
struct Reader<Format::kIq4Nl> {
  static constexpr Shape kShape{128, 255, 1, false};

  [[gnu::always_inline]] static Codes codes(const Stored& stored, int col) {
    return look_up(kIq4Levels, fields<16, 4>(stored.codes, col));
  }

  static Factors factors(const Stored& stored) { return {{load_f16(stored.scales)}, {}}; }
};

template <>
struct Reader<Format::kIq4Xs> {
  static constexpr Shape kShape{128, 255, 1, false};

  [[gnu::always_inline]] static Codes codes(const Stored& stored, int col) {
    return look_up(kIq4Levels, fields<16, 4>(stored.codes + 8, col));
  }

  [[gnu::always_inline]] static Factors factors(const Stored& stored) {
    const Words low = load<uint>(stored.codes + 4) >> Words{0, 4, 8, 12, 16, 20, 24, 28};
    const Words high = load<uint>(stored.codes) >> Words{12, 14, 16, 18, 20, 22, 24, 26};
    return {{splat_half(stored.codes) * to_floats(Ints((low & 15) | (high & 48)) - 32)}, {}};
  }
};

template <>
struct Reader<Format::kQ2K> {
  static constexpr Shape kShape{0, 3, 2, true};

  [[gnu::always_inline]] static Codes codes(const Stored& stored, int col) {
    return fields<32, 2>(stored.codes + 16, col);
  }

  static Factors factors(const Stored& stored) {
    Factors factors;
    for (int half = 0; half < 2; ++half) {
      const auto both = load<ulong>(stored.codes + 8 * half);
      factors.scales[half] =
          splat_half(stored.codes + 80) * bytes_as_floats(both & 15 * kEachOfEight);
      factors.offsets[half] =
          -(splat_half(stored.codes + 82) * bytes_as_floats(both >> 4 & 15 * kEachOfEight));
    }
    return factors;
  }
};

template <>
struct Reader<Format::kQ3K> {
  static constexpr Shape kShape{4, 7, 2, false};

  [[gnu::always_inline]] static Codes codes(const Stored& stored, int col) {
    return fields<32, 2>(stored.codes + 32, col) | fields<32, 1, 2>(stored.codes, col);
  }

  static Factors factors(const Stored& stored) {
    const auto low = load<ulong>(stored.codes + 96);
    const auto high = load<uint>(stored.codes + 104);
    Factors factors{};
    for (int half = 0; half < 2; ++half) {
      const ulong tops = (high >> (4 * half)) | ulong{high >> (4 * half + 2)} << 32;
      const ulong six_bits = (low >> (4 * half) & 15 * kEachOfEight) | (tops & 3 * kEachOfEight)
                                                                           << 4;
      factors.scales[half] = splat_half(stored.scales) * (bytes_as_floats(six_bits) - 32);
    }
    return factors;
  }
};

// The first 16 bytes of Q4_K and Q5_K.
[[gnu::always_inline]] inline Factors six_bit_factors(const std::uint8_t* block) {
  const auto last_nibbles = load<uint>(block + 12);
  const auto eight = [&](int side) {
    const auto first = load<uint>(block + 4 + 4 * side);
    const uint last = (last_nibbles >> (4 * side) & 15 * kEachByte) | (first >> 2 & 48 * kEachByte);
    return splat_half(block + 2 * side) *
           bytes_as_floats((first & 63 * kEachByte) | ulong{last} << 32);
  };
  return {{eight(0)}, {-eight(1)}};
}

template <>
struct Reader<Format::kQ4K> {
  static constexpr Shape kShape{0, 15, 1, true};

  [[gnu::always_inline]] static Codes codes(const Stored& stored, int col) {
    return fields<32, 4>(stored.codes + 16, col);
  }

  [[gnu::always_inline]] static Factors factors(const Stored& stored) {
    return six_bit_factors(stored.codes);
  }
};

template <>
struct Reader<Format::kQ5K> : Reader<Format::kQ4K> {
  static constexpr Shape kShape{0, 31, 1, true};

  [[gnu::always_inline]] static Codes codes(const Stored& stored, int col) {
    return fields<32, 4>(stored.codes + 48, col) | fields<32, 1, 4>(stored.codes + 16, col);
  }
};

template <>
struct Reader<Format::kQ6K> {
  static constexpr Shape kShape{32, 63, 2, false};

  [[gnu::always_inline]] static Codes codes(const Stored& stored, int col) {
    return fields<64, 4>(stored.codes, col) | fields<32, 2, 4>(stored.codes + 128, col);
  }

  [[gnu::always_inline]] static Factors factors(const Stored& stored) {
    const Floats scale = splat_half(stored.scales);
    return {{scale * to_floats(load_int8(stored.codes + 192)),
             scale * to_floats(load_int8(stored.codes + 200))},
            {}};
  }
};

inline Factors affine_factors(const Stored& stored) {
  const auto eight = [&](const std::uint8_t* plane) {
    const int shift = std::countr_zero(static_cast<uint>(stored.layout.group / kScaleGroup));
    const ScaleType type = info_of(stored.layout.format).scale;
    if (type == ScaleType::kFloat32) {
      return from_lanes<Floats>([&](int i) { return load<float>(plane + (i >> shift) * 4); });
    }
    using Eight = std::uint16_t __attribute__((vector_size(16)));
    const auto bits =
        from_lanes<Eight>([&](int i) { return load<std::uint16_t>(plane + (i >> shift) * 2); });
    return type == ScaleType::kFloat16 ? load_f16(&bits) : load_bf16(&bits);
  };
  return {{eight(stored.scales)}, {eight(stored.biases)}};
}

template <int kBits>
struct AffineReader {
  static constexpr Shape kShape{0, (1 << kBits) - 1, 1, true};

  [[gnu::always_inline]] static Codes codes(const Stored& stored, int col) {
    if constexpr (kBits == 8) {
      return load<Codes>(stored.codes + col);
    } else if constexpr (kBits == 4) {
      const Codes pairs = widened(stored.codes + col / 2);
      return (pairs | pairs << 4) & 15 * kEachByte;
    } else {
      const auto eight = [&](int lane) {
        const int i = col / 8 + lane;
        const int start = std::min(i * kBits, kChunkCols / 8 * kBits - 8);  // within the chunk
        return load<ulong>(stored.codes + start) >> (8 * (i * kBits - start));
      };
      // Three times, the upper half of each cluster of codes moves away from the lower.
      const auto part = [](Longs clusters, int codes, ulong starts) {
        const ulong mask = ((ulong{1} << (codes * kBits)) - 1) * starts;
        return (clusters & mask) | (clusters >> (codes * kBits) & mask) << (8 * codes);
      };
      const Longs fours = part(from_lanes<Longs>(eight), 4, 1);
      return Codes(part(part(fours, 2, 0x0000000100000001), 1, 0x0001000100010001));
    }
  }

  static Factors factors(const Stored& stored) { return affine_factors(stored); }
};

}  // namespace colibri::cpu::COLIBRI_ISA::blocks
