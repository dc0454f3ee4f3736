// A reader for each format whose blocks hold indices into a codebook.
//
// In place of `codes` they have `eight(block, group, i)`: run i of a group of 32 columns.
#pragma once

#include "core/codebooks.h"
#include "cpu/kernels/blocks/readers.h"

namespace colibri::cpu::COLIBRI_ISA::blocks {

inline constexpr int kSignedZero = 64;  // above every magnitude

// Eight signs, in a form that takes magnitudes to codes with no carry from byte to byte.
struct Signs {
  ulong apply(ulong magnitudes) const { return (magnitudes ^ flipped) + added; }

  ulong flipped;
  ulong added;
};

// By their bits. Where seven are stored, the eighth makes the number of minuses even.
template <int kBits>
inline constexpr auto kSigns = [] {
  std::array<Signs, 1 << kBits> table{};
  for (uint stored = 0; stored < table.size(); ++stored) {
    const uint bits = kBits == 8 ? stored : stored | std::popcount(stored) % 2 << 7;
    for (int i = 0; i < 8; ++i) {
      const bool is_minus = bits >> i & 1;
      table[stored].flipped |= ulong(is_minus ? kSignedZero - 1 : 0) << (8 * i);
      table[stored].added |= ulong(is_minus ? 1 : kSignedZero) << (8 * i);
    }
  }
  return table;
}();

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

template <>
struct Reader<Format::kIq2Xxs> {
  static constexpr Shape kShape{kSignedZero, 127, 1, false};

  static ulong eight(const std::uint8_t* block, Index group, int i) {
    const Signs& signs = kSigns<7>[load<uint>(block + 8 * group + 4) >> (7 * i) & 127];
    return signs.apply(load<ulong>(kCodebooks.iq2_xxs[block[8 * group + i]]));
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
struct Reader<Format::kIq2Xs> {
  static constexpr Shape kShape{kSignedZero, 127, 2, false};

  static ulong eight(const std::uint8_t* block, Index group, int i) {
    const uint bits = load<std::uint16_t>(block + 8 * group + 2 * i);
    return kSigns<7>[bits >> 9].apply(load<ulong>(kCodebooks.iq2_xs[bits & 511]));
  }

  static Factors factors(const Stored& stored) {
    return iq2_factors(stored.scales, stored.codes + 64);
  }
};

template <>
struct Reader<Format::kIq2S> {
  static constexpr Shape kShape{kSignedZero, 127, 2, false};

  static ulong eight(const std::uint8_t* block, Index group, int i) {
    const int index = block[4 * group + i] | (block[64 + group] >> (2 * i) & 3) << 8;
    return kSigns<8>[block[32 + 4 * group + i]].apply(load<ulong>(kCodebooks.iq2_s[index]));
  }

  static Factors factors(const Stored& stored) {
    return iq2_factors(stored.scales, stored.codes + 72);
  }
};

template <>
struct Reader<Format::kIq3Xxs> {
  static constexpr Shape kShape{kSignedZero, 127, 1, false};

  static ulong eight(const std::uint8_t* block, Index group, int i) {
    const std::uint8_t* indices = block + 8 * group + 2 * i;
    const Signs& signs = kSigns<7>[load<uint>(block + 64 + 4 * group) >> (7 * i) & 127];
    return signs.apply(two_rows(kCodebooks.iq3_xxs[indices[0]], kCodebooks.iq3_xxs[indices[1]]));
  }

  static Factors factors(const Stored& stored) {
    return {{odd_multiples(stored.scales, 0.25f, top_nibbles(stored.codes + 64, 4))}, {}};
  }
};

template <>
struct Reader<Format::kIq3S> {
  static constexpr Shape kShape{kSignedZero, 127, 1, false};

  static ulong eight(const std::uint8_t* block, Index group, int i) {
    const auto row = [&](int four) -> const auto& {
      return kCodebooks.iq3_s[block[8 * group + four] | (block[64 + group] >> four & 1) << 8];
    };
    return kSigns<8>[block[72 + 4 * group + i]].apply(two_rows(row(2 * i), row(2 * i + 1)));
  }

  static Factors factors(const Stored& stored) {
    return {{odd_multiples(stored.scales, 1, nibbles_as_floats(load<uint>(stored.codes + 104)))},
            {}};
  }
};

// IQ1's -1, 0 and 1 are all moved up or down by an eighth. Counted in eighths, they are integers.
inline constexpr int kIq1Zero = 9;

inline ulong iq1_row(int index, ulong moved_down) {
  return load<ulong>(kCodebooks.iq1[index]) + ((moved_down - 1) & 2 * kEachOfEight);
}

template <>
struct Reader<Format::kIq1S> {
  static constexpr Shape kShape{kIq1Zero, 18, 1, false};

  static ulong eight(const std::uint8_t* block, Index group, int i) {
    const int bits = load<std::uint16_t>(block + 32 + 2 * group);
    return iq1_row(block[4 * group + i] | (bits >> (3 * i) & 7) << 8, bits >> 15);
  }

  static Factors factors(const Stored& stored) {
    const auto numbers = from_lanes<Ints>([&](int i) { return stored.codes[33 + 2 * i] >> 4 & 7; });
    return {{odd_multiples(stored.scales, 0.125f, to_floats(numbers))}, {}};
  }
};

template <>
struct Reader<Format::kIq1M> {
  static constexpr Shape kShape{kIq1Zero, 18, 2, false};

  static ulong eight(const std::uint8_t* block, Index group, int i) {
    const int nibble = block[32 + 2 * group + i / 2] >> (i % 2 * 4);
    return iq1_row(block[4 * group + i] | (nibble & 7) << 8, nibble >> 3 & 1);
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
