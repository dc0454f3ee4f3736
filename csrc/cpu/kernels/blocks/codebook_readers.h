// A reader for each format whose blocks hold indices into a codebook.
#pragma once

#include "core/codebooks.h"
#include "cpu/kernels/blocks/readers.h"

namespace colibri::cpu::COLIBRI_ISA::blocks {

inline constexpr int kSignedZero = 64;  // above every magnitude

inline ulong with_signs(ulong magnitudes, uint signs) {
  return kSignedZero * kEachOfEight + magnitudes - 2 * (magnitudes & kByteMasks[signs]);
}

// Of the low seven bits. The eighth sign makes the number of minuses even.
inline uint with_parity(uint bits) {
  return (bits & 127) | __builtin_parity(bits & 127) << 7;
}

inline ulong two_rows(const std::uint8_t (&first)[4], const std::uint8_t (&second)[4]) {
  return load<uint>(first) | ulong{load<uint>(second)} << 32;
}

// The scales are the block's, times `unit`, times one more than twice a small number.
inline Floats odd_multiples(const std::uint8_t* scale, float unit, Floats numbers) {
  return splat_half(scale) * ((2 * numbers + 1) * unit);
}

inline Floats top_nibbles(const std::uint8_t* words, int stride) {
  return to_floats(from_lanes<Ints>([&](int i) { return words[i * stride + 3] >> 4; }));
}

// Derived::eight(block, i) gives the codes of columns 8i to 8i + 7.
template <typename Derived>
struct ByEights {
  [[gnu::always_inline]] static Codes codes(const Stored& stored, int col) {
    return by_eights(col, [&](int i) { return Derived::eight(stored.codes, i); });
  }
};

template <>
struct Reader<Format::kIq2Xxs> : ByEights<Reader<Format::kIq2Xxs>> {
  static constexpr Shape kShape{kSignedZero, 127, 1, false};

  static ulong eight(const std::uint8_t* block, int i) {
    const std::uint8_t* group = block + i / 4 * 8;
    return with_signs(load<ulong>(kCodebooks.iq2_xxs[group[i % 4]]),
                      with_parity(load<uint>(group + 4) >> (i % 4 * 7)));
  }

  static Factors factors(const Stored& stored) {
    return {{odd_multiples(stored.scales, 0.125f, top_nibbles(stored.codes + 4, 8))}, {}};
  }
};

inline Factors iq2_factors(const std::uint8_t* scale, const std::uint8_t* nibbles) {
  return {{odd_multiples(scale, 0.125f, nibbles_as_floats(load<uint>(nibbles))),
           odd_multiples(scale, 0.125f, nibbles_as_floats(load<uint>(nibbles + 4)))},
          {}};
}

template <>
struct Reader<Format::kIq2Xs> : ByEights<Reader<Format::kIq2Xs>> {
  static constexpr Shape kShape{kSignedZero, 127, 2, false};

  static ulong eight(const std::uint8_t* block, int i) {
    const uint bits = load<std::uint16_t>(block + 2 * i);
    return with_signs(load<ulong>(kCodebooks.iq2_xs[bits & 511]), with_parity(bits >> 9));
  }

  static Factors factors(const Stored& stored) {
    return iq2_factors(stored.scales, stored.codes + 64);
  }
};

template <>
struct Reader<Format::kIq2S> : ByEights<Reader<Format::kIq2S>> {
  static constexpr Shape kShape{kSignedZero, 127, 2, false};

  static ulong eight(const std::uint8_t* block, int i) {
    const int index = block[i] | (block[64 + i / 4] >> (i % 4 * 2) & 3) << 8;
    return with_signs(load<ulong>(kCodebooks.iq2_s[index]), block[32 + i]);
  }

  static Factors factors(const Stored& stored) {
    return iq2_factors(stored.scales, stored.codes + 72);
  }
};

template <>
struct Reader<Format::kIq3Xxs> : ByEights<Reader<Format::kIq3Xxs>> {
  static constexpr Shape kShape{kSignedZero, 127, 1, false};

  static ulong eight(const std::uint8_t* block, int i) {
    const auto& rows = kCodebooks.iq3_xxs;
    return with_signs(two_rows(rows[block[2 * i]], rows[block[2 * i + 1]]),
                      with_parity(load<uint>(block + 64 + i / 4 * 4) >> (i % 4 * 7)));
  }

  static Factors factors(const Stored& stored) {
    return {{odd_multiples(stored.scales, 0.25f, top_nibbles(stored.codes + 64, 4))}, {}};
  }
};

template <>
struct Reader<Format::kIq3S> : ByEights<Reader<Format::kIq3S>> {
  static constexpr Shape kShape{kSignedZero, 127, 1, false};

  static ulong eight(const std::uint8_t* block, int i) {
    const auto index = [&](int four) {
      return block[four] | (block[64 + four / 8] >> (four % 8) & 1) << 8;
    };
    const auto& rows = kCodebooks.iq3_s;
    return with_signs(two_rows(rows[index(2 * i)], rows[index(2 * i + 1)]), block[72 + i]);
  }

  static Factors factors(const Stored& stored) {
    return {{odd_multiples(stored.scales, 1, nibbles_as_floats(load<uint>(stored.codes + 104)))},
            {}};
  }
};

// IQ1's -1, 0 and 1 are all moved up or down by an eighth. Counted in eighths, they are integers.
inline constexpr int kIq1Zero = 9;

inline ulong iq1_row(int index, bool moved_down) {
  return load<ulong>(kCodebooks.iq1[index]) + (moved_down ? 0 : 2 * kEachOfEight);
}

template <>
struct Reader<Format::kIq1S> : ByEights<Reader<Format::kIq1S>> {
  static constexpr Shape kShape{kIq1Zero, 18, 1, false};

  static ulong eight(const std::uint8_t* block, int i) {
    const int bits = load<std::uint16_t>(block + 32 + i / 4 * 2);
    return iq1_row(block[i] | (bits >> (i % 4 * 3) & 7) << 8, bits >> 15);
  }

  static Factors factors(const Stored& stored) {
    const auto numbers = from_lanes<Ints>([&](int i) { return stored.codes[33 + 2 * i] >> 4 & 7; });
    return {{odd_multiples(stored.scales, 0.125f, to_floats(numbers))}, {}};
  }
};

template <>
struct Reader<Format::kIq1M> : ByEights<Reader<Format::kIq1M>> {
  static constexpr Shape kShape{kIq1Zero, 18, 2, false};

  static ulong eight(const std::uint8_t* block, int i) {
    const int nibble = block[32 + i / 2] >> (i % 2 * 4);
    return iq1_row(block[i] | (nibble & 7) << 8, nibble & 8);
  }

  // Each of four 16-bit words has four numbers of 3 bits, and then a quarter of the block's scale.
  static Factors factors(const Stored& stored) {
    const std::uint8_t* words = stored.codes + 48;
    const std::uint8_t scale[] = {static_cast<std::uint8_t>(words[1] >> 4 | (words[3] & 0xF0)),
                                  static_cast<std::uint8_t>(words[5] >> 4 | (words[7] & 0xF0))};
    Factors factors{};
    for (int half = 0; half < 2; ++half) {
      const Words numbers = load<uint>(words + 4 * half) >> Words{0, 3, 6, 9, 16, 19, 22, 25};
      factors.scales[half] = odd_multiples(scale, 0.125f, to_floats(Ints(numbers & 7)));
    }
    return factors;
  }
};

}  // namespace colibri::cpu::COLIBRI_ISA::blocks
