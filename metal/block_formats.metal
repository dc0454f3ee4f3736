// GGUF's and MLX's formats to float32, with the same bits as csrc/cpu/kernels/blocks gives.
// docs/formats.md has the layouts.
//
// One decoder serves them all, and asks for the format as it runs. It is long, so a kernel should
// call it from few places. It needs rows that are aligned to four bytes.

// The numbers of colibri::Format.
constant uint cb_q4_1 = 20;
constant uint cb_q5_0 = 21;
constant uint cb_q5_1 = 22;
constant uint cb_iq4_nl = 23;
constant uint cb_q2_k = 24;
constant uint cb_q3_k = 25;
constant uint cb_q4_k = 26;
constant uint cb_q5_k = 27;
constant uint cb_q6_k = 28;
constant uint cb_iq4_xs = 29;
constant uint cb_iq1_s = 30;
constant uint cb_iq1_m = 31;
constant uint cb_iq2_xxs = 32;
constant uint cb_iq2_xs = 33;
constant uint cb_iq2_s = 34;
constant uint cb_iq3_xxs = 35;
constant uint cb_iq3_s = 36;
// Each width has three numbers in a row: for scales in BF16, F16 and F32.
constant uint cb_affine2 = 40;
constant uint cb_affine4 = 46;
constant uint cb_affine8 = 55;

constant uint cb_any_blocks = 0xFFFEu;  // in a template: whichever of these the matrix has
constant uint cb_each_byte = 0x01010101u;

// IQ4's levels, plus 128. The format fixes them: they are from ggml (MIT licence, the ggml
// authors).
constant uint cb_iq4_levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                   129, 141, 153, 166, 181, 197, 217, 241};

// Eight columns, a byte each. A weight is (code - zero) * scale + offset.
struct CbByteRun {
  uint2 codes;
  uint zero;
  float scale;
  float offset;
};

// Without an offset it is -0, which alone leaves every weight as it is.
inline CbByteRun cb_byte_run(uint2 codes, uint zero, float scale) {
  CbByteRun run = {codes, zero, scale, -0.0f};
  return run;
}

// `factors` are the scale and the offset.
inline CbByteRun cb_offset_run(uint2 codes, float2 factors) {
  CbByteRun run = {codes, 0u, factors.x, factors.y};
  return run;
}

inline float cb_half_value(uint bits) {
  return float(as_type<half>(ushort(bits)));
}

inline float cb_half_at(device const uchar* bytes, uint index) {
  return cb_half_value(cb_load<ushort>(bytes, index));
}

inline float2 cb_two_halves(uint word) {
  return float2(as_type<half2>(word));
}

// Bytes 0 and 2, less `zero`.
inline half2 cb_even_bytes(uint word, uint zero) {
  return cb_halves_less(cb_select_bits(0x00FF00FFu, word, 0x64006400u),
                        0x64006400u + zero * 0x00010001u);
}

inline CbCodePairs cb_byte_pairs(uint2 codes, uint zero) {
  uint low = cb_low_halves(codes.x, codes.y);
  uint high = cb_high_halves(codes.x, codes.y);
  CbCodePairs halves;
  halves.pairs[0] = cb_even_bytes(low, zero);
  halves.pairs[1] = cb_even_bytes(low >> 8, zero);
  halves.pairs[2] = cb_even_bytes(high, zero);
  halves.pairs[3] = cb_even_bytes(high >> 8, zero);
  return halves;
}

inline uint2 cb_two_words(device const uchar* bytes) {
  return uint2(cb_load<uint>(bytes, 0), cb_load<uint>(bytes, 1));
}

// Of each byte, so many bits from `shift` up.
inline uint2 cb_bits_of_bytes(uint2 words, uint shift, uint bits) {
  uint mask = ((1u << bits) - 1) * cb_each_byte;
  return uint2((words.x >> shift) & mask, (words.y >> shift) & mask);
}

// GGUF packs codes in strips of `width` bytes. The lowest bits of a strip's bytes are as many
// columns, the next bits are the next columns, and so on.
inline uint2 cb_fields(device const uchar* strips, uint width, uint bits, uint run) {
  uint layer = 8 * run / width;
  uint2 words = cb_two_words(strips + layer / (8 / bits) * width + 8 * run % width);
  return cb_bits_of_bytes(words, layer % (8 / bits) * bits, bits);
}

// The low eight bits, each in a byte.
inline uint2 cb_spread_bits(uint bits) {
  return uint2(((bits & 15u) * 0x00204081u) & cb_each_byte,
               (((bits >> 4) & 15u) * 0x00204081u) & cb_each_byte);
}

inline uint2 cb_iq4_codes(uint2 words, bool high) {
  uint2 first = cb_look_up_nibbles(cb_iq4_levels, words.x);
  uint2 second = cb_look_up_nibbles(cb_iq4_levels, words.y);
  return high ? uint2(first.y, second.y) : uint2(first.x, second.x);
}

// Blocks of 32: perhaps a scale and an offset, perhaps a word of fifth bits, and then nibbles.
inline CbByteRun cb_small_block_run(uint format, CbRow row, uint run) {
  bool has_offset = format != cb_q5_0;
  bool has_fifth = format != cb_q4_1;
  uint nibbles_at = has_offset && has_fifth ? 8 : 4;
  device const uchar* block = row.codes + run / 4 * (nibbles_at + 16);
  uint2 codes = cb_fields(block + nibbles_at, 16, 4, run % 4);
  if (has_fifth) {
    codes += cb_spread_bits(block[nibbles_at - 4 + run % 4]) * 16u;
  }
  if (has_offset) {
    return cb_offset_run(codes, cb_two_halves(cb_load<uint>(block, 0)));
  }
  return cb_byte_run(codes, 16, cb_half_at(row.scales, run / 4));
}

// From the first 16 bytes of Q4_K or Q5_K: the scales of groups 2 * pair and the next, and then
// their minimums, a byte each.
inline uint cb_six_bit_numbers(uint4 header, uint pair) {
  uint shift = pair % 2 * 16;
  uint first = cb_low_halves(header.y >> shift, header.z >> shift);
  uint nibbles = cb_low_halves(header.w >> shift, header.w >> (shift + 4));
  return (pair < 2 ? first : cb_select_bits(0x0F0F0F0Fu, nibbles, first >> 2)) & 0x3F3F3F3Fu;
}

// The scale and the offset of the pair's first or second group.
inline float2 cb_six_bit_factors(uint4 header, uint pair, uint side) {
  float2 numbers = float2(cb_even_bytes(cb_six_bit_numbers(header, pair) >> (8 * side), 0));
  float2 factors = cb_two_halves(header.x) * numbers;
  return float2(factors.x, -factors.y);
}

inline CbByteRun cb_six_bit_run(uint format, CbRow row, uint run) {
  bool has_fifth = format == cb_q5_k;
  device const uchar* block = row.codes + run / 32 * (has_fifth ? 176 : 144);
  uint2 codes = cb_fields(block + (has_fifth ? 48 : 16), 32, 4, run % 32);
  if (has_fifth) {
    codes += cb_fields(block + 16, 32, 1, run % 32) * 16u;
  }
  uint2 first = cb_two_words(block);
  uint2 second = cb_two_words(block + 8);
  uint4 header = uint4(first.x, first.y, second.x, second.y);
  return cb_offset_run(codes, cb_six_bit_factors(header, run % 32 / 8, run / 4 % 2));
}

// From the first eight bytes of a block.
inline float cb_iq4_xs_scale(uint2 header, uint group) {
  uint number = ((header.y >> (4 * group)) & 15u) | ((header.x >> (12 + 2 * group)) & 48u);
  return cb_half_value(header.x) * float(int(number) - 32);
}

inline float cb_signed_byte(uint bits) {
  return float(int((bits & 255u) ^ 128u) - 128);
}

// A codebook's magnitudes, negated where the low eight bits of `signs` say so.
inline CbByteRun cb_signed_run(uint2 magnitudes, uint signs, float scale) {
  uint2 masks = cb_spread_bits(signs) * 255u;
  uint2 negated = uint2(magnitudes.x & masks.x, magnitudes.y & masks.y);
  return cb_byte_run(magnitudes + 64u * cb_each_byte - negated * 2u, 64, scale);
}

// Of the low seven bits. The eighth sign makes the number of minuses even.
inline uint cb_with_parity(uint bits) {
  return (bits & 127u) | (popcount(bits & 127u) & 1u) << 7;
}

inline uint2 cb_codebook_row(device const uint* rows, uint index) {
  return reinterpret_cast<device const uint2*>(rows)[index];
}

inline float cb_odd_multiple(float scale, float unit, uint number) {
  return scale * (float(2 * number + 1) * unit);
}

inline uint cb_nibble_at(device const uchar* bytes, uint index) {
  return (uint(bytes[index / 2]) >> (index % 2 * 4)) & 15u;
}

// IQ1's -1, 0 and 1 are all moved up or down by an eighth. Counted in eighths, they are integers.
inline CbByteRun cb_iq1_run(device const uint* codebook, uint index, bool moved_down, float scale,
                            uint number) {
  return cb_byte_run(cb_codebook_row(codebook + cb_iq1_rows, index), moved_down ? 9u : 7u,
                     cb_odd_multiple(scale, 0.125f, number & 7u));
}

// Each of four 16-bit words has four numbers of 3 bits, and then a quarter of the block's scale.
inline CbByteRun cb_iq1_m_run(device const uchar* block, uint i, device const uint* codebook) {
  uint2 words = cb_two_words(block + 48);
  uint scale = ((words.x >> 12) & 0xFu) | ((words.x >> 24) & 0xF0u) | ((words.y >> 4) & 0xF00u) |
               ((words.y >> 16) & 0xF000u);
  uint number = (i < 16 ? words.x : words.y) >> (i / 8 % 2 * 16 + i / 2 % 4 * 3);
  uint nibble = cb_nibble_at(block + 32, i);
  return cb_iq1_run(codebook, uint(block[i]) | (nibble & 7u) << 8, nibble >= 8,
                    cb_half_value(scale), number);
}

// Run i of a block of 256 columns whose `scale` is in the plane.
inline CbByteRun cb_scaled_block_run(uint format, device const uchar* blocks, uint number, uint i,
                                     float scale, device const uint* codebook) {
  switch (format) {
    case cb_q3_k: {
      device const uchar* block = blocks + number * 108;
      uint low = (uint(block[96 + i / 2 % 8]) >> (i / 16 * 4)) & 15u;
      uint high = (uint(block[104 + i / 2 % 4]) >> (i / 8 * 2)) & 3u;
      return cb_byte_run(cb_fields(block + 32, 32, 2, i) + cb_fields(block, 32, 1, i) * 4u, 4,
                         scale * float(int(low | high << 4) - 32));
    }
    case cb_q6_k: {
      device const uchar* block = blocks + number * 208;
      return cb_byte_run(cb_fields(block, 64, 4, i) + cb_fields(block + 128, 32, 2, i) * 16u, 32,
                         scale * cb_signed_byte(block[192 + i / 2]));
    }
    case cb_iq1_s: {
      device const uchar* block = blocks + number * 48;
      uint bits = cb_load<ushort>(block + 32, i / 4);
      return cb_iq1_run(codebook, uint(block[i]) | ((bits >> (i % 4 * 3)) & 7u) << 8,
                        bits >= 0x8000u, scale, bits >> 12);
    }
    case cb_iq2_xxs: {
      device const uchar* group = blocks + number * 64 + i / 4 * 8;
      uint word = cb_load<uint>(group, 1);
      return cb_signed_run(cb_codebook_row(codebook + cb_iq2_xxs_rows, group[i % 4]),
                           cb_with_parity(word >> (i % 4 * 7)),
                           cb_odd_multiple(scale, 0.125f, word >> 28));
    }
    case cb_iq2_xs: {
      device const uchar* block = blocks + number * 72;
      uint bits = cb_load<ushort>(block, i);
      return cb_signed_run(cb_codebook_row(codebook + cb_iq2_xs_rows, bits & 511u),
                           cb_with_parity(bits >> 9),
                           cb_odd_multiple(scale, 0.125f, cb_nibble_at(block + 64, i / 2)));
    }
    case cb_iq2_s: {
      device const uchar* block = blocks + number * 80;
      uint index = uint(block[i]) | ((uint(block[64 + i / 4]) >> (i % 4 * 2)) & 3u) << 8;
      return cb_signed_run(cb_codebook_row(codebook + cb_iq2_s_rows, index), block[32 + i],
                           cb_odd_multiple(scale, 0.125f, cb_nibble_at(block + 72, i / 2)));
    }
    case cb_iq3_xxs: {
      device const uchar* block = blocks + number * 96;
      uint indices = cb_load<ushort>(block, i);
      uint word = cb_load<uint>(block + 64, i / 4);
      return cb_signed_run(uint2(codebook[indices & 255u], codebook[indices >> 8]),
                           cb_with_parity(word >> (i % 4 * 7)),
                           cb_odd_multiple(scale, 0.25f, word >> 28));
    }
    default: {  // cb_iq3_s
      device const uchar* block = blocks + number * 108;
      device const uint* rows = codebook + cb_iq3_s_rows;
      uint indices = cb_load<ushort>(block, i);
      uint ninths = uint(block[64 + i / 4]) >> (i % 4 * 2);
      uint2 magnitudes = uint2(rows[(indices & 255u) | (ninths & 1u) << 8],
                               rows[(indices >> 8) | (ninths & 2u) << 7]);
      return cb_signed_run(magnitudes, block[72 + i],
                           cb_odd_multiple(scale, 1.0f, cb_nibble_at(block + 104, i / 4)));
    }
  }
}

// Which scale 32 columns have. The groups are of 32, 64 or 128.
inline uint cb_affine_group(constant CbMatrix& matrix, uint thirty_two) {
  return thirty_two >> (matrix.group / 64);
}

// The bits of a scale and of its bias, where each has 16.
inline uint2 cb_affine_bits(constant CbMatrix& matrix, CbRow row, uint group) {
  return uint2(uint(cb_load<ushort>(row.scales, group)),
               uint(cb_load<ushort>(row.scales + matrix.bias_distance, group)));
}

inline float2 cb_affine_factors(constant CbMatrix& matrix, uint2 bits) {
  bool is_bf16 = (matrix.format - cb_affine2) % 3 == 0;
  return float2(is_bf16 ? as_type<float>(bits.x << 16) : cb_half_value(bits.x),
                is_bf16 ? as_type<float>(bits.y << 16) : cb_half_value(bits.y));
}

// The first four codes of a stream, each in a byte.
inline uint cb_spread_codes(uint stream, uint bits) {
  uint mask = ((1u << bits) - 1) * 0x00010001u;
  uint pairs = cb_low_halves(stream, stream >> (2 * bits));
  return (pairs & mask) | ((pairs >> bits) & mask) << 8;
}

inline CbByteRun cb_affine_run(constant CbMatrix& matrix, CbRow row, uint run) {
  uint bits = matrix.format >= cb_affine8 ? 8 : (matrix.format - cb_affine2) / 3 + 2;
  uint start = run * bits;  // in bytes; at no width does a run touch three words
  ulong stream = ulong(cb_load<uint>(row.codes, start / 4)) |
                 ulong(cb_load<uint>(row.codes, (start + bits - 1) / 4)) << 32;
  stream >>= start % 4 * 8;
  uint2 codes =
      uint2(cb_spread_codes(uint(stream), bits), cb_spread_codes(uint(stream >> (4 * bits)), bits));
  uint group = cb_affine_group(matrix, run / 4);
  if ((matrix.format - cb_affine2) % 3 == 2) {
    return cb_offset_run(codes, float2(cb_load<float>(row.scales, group),
                                       cb_load<float>(row.scales + matrix.bias_distance, group)));
  }
  return cb_offset_run(codes, cb_affine_factors(matrix, cb_affine_bits(matrix, row, group)));
}

inline CbByteRun cb_read_run(constant CbMatrix& matrix, CbRow row, uint run,
                             device const uint* codebook) {
  if (matrix.format >= cb_affine2) {
    return cb_affine_run(matrix, row, run);
  }
  uint i = run % 32;
  switch (matrix.format) {
    case cb_q4_1:
    case cb_q5_0:
    case cb_q5_1:
      return cb_small_block_run(matrix.format, row, run);
    case cb_q4_k:
    case cb_q5_k:
      return cb_six_bit_run(matrix.format, row, run);
    case cb_iq4_nl:
    case cb_iq4_xs: {
      bool is_small = matrix.format == cb_iq4_nl;
      device const uchar* block = row.codes + run / 32 * (is_small ? 128 : 136);
      uint2 words = cb_two_words(block + (is_small ? 0 : 8) + i / 4 * 16 + i % 2 * 8);
      return cb_byte_run(
          cb_iq4_codes(words, i % 4 >= 2), 128,
          is_small ? cb_half_at(row.scales, run / 4) : cb_iq4_xs_scale(cb_two_words(block), i / 4));
    }
    case cb_q2_k: {
      device const uchar* block = row.codes + run / 32 * 84;
      uint numbers = block[i / 2];
      float2 factors = cb_two_halves(cb_load<uint>(block, 20)) *
                       float2(float(numbers & 15u), float(numbers >> 4));
      return cb_offset_run(cb_fields(block + 16, 32, 2, i), float2(factors.x, -factors.y));
    }
    case cb_iq1_m:
      return cb_iq1_m_run(row.codes + run / 32 * 56, i, codebook);
    default:
      return cb_scaled_block_run(matrix.format, row.codes, run / 32, i,
                                 cb_half_at(row.scales, run / 32), codebook);
  }
}

inline CbRun cb_weights_of(CbByteRun run) {
  CbRun weights = cb_widen_pairs(cb_byte_pairs(run.codes, run.zero));
  weights.low *= run.scale;
  weights.high *= run.scale;
  weights.low += run.offset;
  weights.high += run.offset;
  return weights;
}

// The same run of several rows, through one copy of the decoder. Registers have no index, so the
// rows and their results move up in turn.
template <uint kRows>
inline void cb_decode_runs(constant CbMatrix& matrix, thread const CbRow* rows, uint run,
                           device const uint* codebook, thread CbRun* weights) {
  CbRow waiting[kRows];
  CbByteRun runs[kRows] = {};
#pragma unroll
  for (uint i = 0; i < kRows; ++i) {
    waiting[i] = rows[i];
  }
#pragma unroll 1
  for (uint turn = 0; turn < kRows; ++turn) {
    CbByteRun latest = cb_read_run(matrix, waiting[0], run, codebook);
#pragma unroll
    for (uint i = 1; i < kRows; ++i) {
      waiting[i - 1] = waiting[i];
      runs[i - 1] = runs[i];
    }
    runs[kRows - 1] = latest;
  }
#pragma unroll
  for (uint i = 0; i < kRows; ++i) {
    weights[i] = cb_weights_of(runs[i]);
  }
}

inline float cb_block_weight_at(constant CbMatrix& matrix, CbRow row, uint col,
                                device const uint* codebook) {
  CbByteRun run = cb_read_run(matrix, row, col / 8, codebook);
  uint code = ((col % 8 < 4 ? run.codes.x : run.codes.y) >> (col % 4 * 8)) & 255u;
  float scaled = float(int(code) - int(run.zero)) * run.scale;
  return scaled + run.offset;
}
