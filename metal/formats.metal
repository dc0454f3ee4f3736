// Stored weights to float32, with the same values as on the CPU. docs/formats.md has the encodings.
//
// A format needs only its number and a case in cb_weight_at. The rest serves the tuned kernels,
// which the host chooses for the formats that its table marks as kTunedOnGpu. Those of GGUF and MLX
// are in block_formats.metal.

// The numbers of colibri::Format.
constant uint cb_f32 = 0;
constant uint cb_int8_row = 1;
constant uint cb_int4_row = 2;  // the host's name for cb_int4_grouped with one group a row
constant uint cb_int4_grouped = 4;
constant uint cb_lattice = 6;
constant uint cb_mxfp4 = 7;
constant uint cb_fp8 = 8;
constant uint cb_bf16 = 16;
constant uint cb_f16 = 17;
constant uint cb_q8 = 18;
constant uint cb_q4 = 19;

// An MXFP4 code at the top of a half is its value divided by this.
constant float cb_mxfp4_unit = 16384.0f;
// The same for an FP8 code, whose exponent has a bias of 7 and not 15.
constant float cb_fp8_unit = 256.0f;

// What an unpacked code must be multiplied by, besides its scale.
inline float cb_code_unit(uint format) {
  return format == cb_mxfp4 ? cb_mxfp4_unit : format == cb_fp8 ? cb_fp8_unit : 1.0f;
}

// The start of one row in each plane.
struct CbRow {
  device const uchar* codes;
  device const uchar* scales;
  bool aligned;  // to 16 bytes; a streamed expert may be aligned to no more than 8
  bool once;     // no other threadgroup will read it
};

inline CbRow cb_row_after(CbRow first, constant CbMatrix& matrix, uint rows) {
  first.codes += ulong(rows) * matrix.code_stride;
  first.scales += ulong(rows) * matrix.scale_stride;
  return first;
}

template <typename T>
inline T cb_load(device const uchar* bytes, uint index) {
  return reinterpret_cast<device const T*>(bytes)[index];
}

template <typename T>
inline T cb_fetch(bool once, device const uchar* bytes, uint index) {
  device const T* place = reinterpret_cast<device const T*>(bytes) + index;
  return once ? cb_load_once(place) : *place;
}

inline uint4 cb_load_16_bytes(CbRow row, uint index) {
  if (row.aligned) {
    return cb_fetch<uint4>(row.once, row.codes, index);
  }
  uint2 low = cb_fetch<uint2>(row.once, row.codes, 2 * index);
  uint2 high = cb_fetch<uint2>(row.once, row.codes, 2 * index + 1);
  return uint4(low.x, low.y, high.x, high.y);
}

inline bool cb_has_byte_codes(uint format) {
  return format == cb_int8_row || format == cb_q8 || format == cb_fp8;
}

inline uint cb_group_of(uint format, constant CbMatrix& matrix, uint col) {
  if (format == cb_int4_grouped) {
    return col / matrix.group;
  }
  if (format == cb_fp8) {
    return col / 128;
  }
  return format == cb_int8_row || format == cb_int4_row ? 0u : col / 32;
}

// A scale as it is stored. Its value is a step apart, so that a kernel can fetch it early.
inline uint cb_scale_bits(uint format, CbRow row, uint group) {
  if (format == cb_mxfp4) {
    return uint(cb_fetch<uchar>(row.once, row.scales, group));
  }
  if (format == cb_q8 || format == cb_q4) {
    return uint(cb_fetch<ushort>(row.once, row.scales, group));
  }
  return cb_fetch<uint>(row.once, row.scales, group);
}

inline float cb_scale_value(uint format, uint bits) {
  if (format == cb_q8 || format == cb_q4) {
    return float(as_type<half>(ushort(bits)));
  }
  return as_type<float>(format == cb_mxfp4 ? bits << 23 : bits);
}

inline float cb_scale_at(uint format, constant CbMatrix& matrix, CbRow row, uint col) {
  return cb_scale_value(format, cb_scale_bits(format, row, cb_group_of(format, matrix, col)));
}

// The FP8 codes in bytes 1 and 3 as halves. A NaN comes out as the number after the largest.
inline half2 cb_fp8_pair(uint word) {
  return as_type<half2>((word & 0x80008000u) | ((word >> 1) & 0x3F803F80u));
}

// The seven ones of a NaN code carry into the exponent's top bit, which makes a half's NaN.
inline half2 cb_restore_nans(half2 pair) {
  uint bits = as_type<uint>(pair);
  return as_type<half2>(bits | ((bits + 0x00800080u) & 0x40004000u));
}

// The fast products look for NaN codes four at a time, which costs less than restoring each. Only
// such a code changes its top bit when 1 is added, and only it can carry into its neighbour.
inline uint cb_fp8_nan_marks(uint first, uint second) {
  return ((first + 0x01010101u) ^ first) | ((second + 0x01010101u) ^ second);
}

inline float cb_nan_if_marked(uint marks, float value) {
  return (marks & 0x80808080u) != 0u ? as_type<float>(0x7FC00000u) : value;
}

inline float cb_weight_at(constant CbMatrix& matrix, CbRow row, uint col) {
  if (matrix.format == cb_f32) {
    return cb_load<float>(row.codes, col);
  }
  if (matrix.format == cb_bf16) {
    return as_type<float>(uint(cb_load<ushort>(row.codes, col)) << 16);
  }
  if (matrix.format == cb_f16) {
    return float(as_type<half>(cb_load<ushort>(row.codes, col)));
  }
  float scale = cb_scale_at(matrix.format, matrix, row, col);
  if (matrix.format == cb_fp8) {
    float2 pair = float2(cb_restore_nans(cb_fp8_pair(uint(cb_load<uchar>(row.codes, col)) << 8)));
    return pair.x * cb_fp8_unit * scale;
  }
  if (cb_has_byte_codes(matrix.format)) {
    return float(int(uint(cb_load<uchar>(row.codes, col)) ^ 128u) - 128) * scale;
  }
  uint nibble = (uint(cb_load<uchar>(row.codes, col / 2)) >> (col % 2 * 4)) & 15u;
  if (matrix.format == cb_mxfp4) {
    int doubled = int((0xC8643210u >> (nibble % 8 * 4)) & 15u);
    return float(nibble >= 8 ? -doubled : doubled) * 0.5f * scale;
  }
  return float(int(nibble) - 8) * scale;
}

// Eight codes as halves: columns (0, 4), (1, 5), (2, 6) and (3, 7). Placing bits in a half's
// mantissa and subtracting the rest is far cheaper on a GPU than converting an integer.
struct CbCodePairs {
  half2 pairs[4];
};

inline half2 cb_halves_less(uint bits, uint subtracted) {
  return as_type<half2>(bits) - as_type<half2>(subtracted);
}

inline CbCodePairs cb_unpack_nibbles(uint format, uint word) {
  CbCodePairs codes;
  if (format == cb_mxfp4) {
    // Each byte gets a sign at its top, and a magnitude in bits 1 to 3.
    uint even = cb_select_bits(0x80808080u, word << 4, word << 1);
    uint odd = cb_select_bits(0x80808080u, word, word >> 3);
    codes.pairs[0] = as_type<half2>((even << 8) & 0x8E008E00u);
    codes.pairs[1] = as_type<half2>((odd << 8) & 0x8E008E00u);
    codes.pairs[2] = as_type<half2>(even & 0x8E008E00u);
    codes.pairs[3] = as_type<half2>(odd & 0x8E008E00u);
    return codes;
  }
  // 1024 + code less 1032, and for the nibble above it 64 + code less 72.
  codes.pairs[0] = cb_halves_less(cb_select_bits(0x000F000Fu, word, 0x64006400u), 0x64086408u);
  codes.pairs[1] = cb_halves_less(cb_select_bits(0x00F000F0u, word, 0x54005400u), 0x54805480u);
  codes.pairs[2] = cb_halves_less(cb_select_bits(0x000F000Fu, word >> 8, 0x64006400u), 0x64086408u);
  codes.pairs[3] = cb_halves_less(cb_select_bits(0x00F000F0u, word >> 8, 0x54005400u), 0x54805480u);
  return codes;
}

// Bytes 0 and 2 hold 128 + code, which becomes 1152 + code, less 1152.
inline half2 cb_offset_bytes(uint word) {
  return cb_halves_less(cb_select_bits(0x00FF00FFu, word, 0x64006400u), 0x64806480u);
}

inline uint cb_low_halves(uint first, uint second) {
  return (first & 0xFFFFu) | second << 16;
}

inline uint cb_high_halves(uint first, uint second) {
  return first >> 16 | (second & 0xFFFF0000u);
}

inline CbCodePairs cb_unpack_bytes(uint format, uint low, uint high) {
  uint words[2] = {cb_low_halves(low, high), cb_high_halves(low, high)};
  CbCodePairs codes;
#pragma unroll
  for (uint i = 0; i < 2; ++i) {
    bool fp8 = format == cb_fp8;
    uint offset = words[i] ^ 0x80808080u;
    codes.pairs[2 * i] = fp8 ? cb_fp8_pair(words[i] << 8) : cb_offset_bytes(offset);
    codes.pairs[2 * i + 1] = fp8 ? cb_fp8_pair(words[i]) : cb_offset_bytes(offset >> 8);
  }
  return codes;
}

// Eight neighbouring columns: what one lane owns at a time in the canonical order.
struct CbRun {
  float4 low;
  float4 high;
};

inline CbRun cb_widen_pairs(CbCodePairs codes) {
  float2 a = float2(codes.pairs[0]);
  float2 b = float2(codes.pairs[1]);
  float2 c = float2(codes.pairs[2]);
  float2 d = float2(codes.pairs[3]);
  CbRun weights;
  weights.low = float4(a.x, b.x, c.x, d.x);
  weights.high = float4(a.y, b.y, c.y, d.y);
  return weights;
}

inline CbRun cb_integer_run(uint format, constant CbMatrix& matrix, CbRow row, uint run) {
  CbCodePairs codes;
  if (cb_has_byte_codes(format)) {
    uint2 words = cb_load<uint2>(row.codes, run);
    codes = cb_unpack_bytes(format, words.x, words.y);
  } else {
    codes = cb_unpack_nibbles(format, cb_load<uint>(row.codes, run));
  }
  if (format == cb_fp8) {
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      codes.pairs[i] = cb_restore_nans(codes.pairs[i]);
    }
  }
  CbRun weights = cb_widen_pairs(codes);
  if (format == cb_mxfp4 || format == cb_fp8) {
    weights.low *= cb_code_unit(format);
    weights.high *= cb_code_unit(format);
  }
  float scale = cb_scale_at(format, matrix, row, 8 * run);
  weights.low *= scale;
  weights.high *= scale;
  return weights;
}

inline float4 cb_widen_16_bits(uint format, uint first, uint second) {
  if (format == cb_bf16) {
    return float4(as_type<float>(first << 16), as_type<float>(first & 0xFFFF0000u),
                  as_type<float>(second << 16), as_type<float>(second & 0xFFFF0000u));
  }
  float2 low = float2(as_type<half2>(first));
  float2 high = float2(as_type<half2>(second));
  return float4(low.x, low.y, high.x, high.y);
}

inline float4 cb_as_floats(uint4 words) {
  return float4(as_type<float>(words.x), as_type<float>(words.y), as_type<float>(words.z),
                as_type<float>(words.w));
}

// A codebook row, negated where the low four bits of `signs` say so.
inline float4 cb_signed_quad(uint magnitudes, uint signs) {
  float4 four = float4(float(magnitudes & 255u), float((magnitudes >> 8) & 255u),
                       float((magnitudes >> 16) & 255u), float(magnitudes >> 24));
  return float4((signs & 1u) != 0u ? -four.x : four.x, (signs & 2u) != 0u ? -four.y : four.y,
                (signs & 4u) != 0u ? -four.z : four.z, (signs & 8u) != 0u ? -four.w : four.w);
}

// A block of 98 bytes is aligned to no more than two.
inline CbRun cb_lattice_run(CbRow row, uint run, device const uint* codebook) {
  device const uchar* block = row.codes + run / 32 * 98;
  uint indices = cb_load<ushort>(block, run % 32);
  uint word_at = 32 + run % 32 / 4 * 2;
  uint word = uint(cb_load<ushort>(block, word_at)) | uint(cb_load<ushort>(block, word_at + 1))
                                                          << 16;
  float block_scale = float(as_type<half>(cb_load<ushort>(block, 48)));
  float scale = block_scale * (float(2 * (word >> 28) + 1) * 0.125f);
  uint signs = (word >> (run % 4 * 7)) & 127u;
  signs |= (popcount(signs) & 1u) << 7;
  CbRun weights;
  weights.low = cb_signed_quad(codebook[indices & 255u], signs) * scale;
  weights.high = cb_signed_quad(codebook[indices >> 8], signs >> 4) * scale;
  return weights;
}

// Of a format that has no plane of scales.
inline CbRun cb_uncoded_run(uint format, CbRow row, uint run, device const uint* codebook) {
  if (format == cb_lattice) {
    return cb_lattice_run(row, run, codebook);
  }
  CbRun weights;
  if (format == cb_f32) {
    weights.low = cb_as_floats(cb_load_16_bytes(row, 2 * run));
    weights.high = cb_as_floats(cb_load_16_bytes(row, 2 * run + 1));
  } else {
    uint4 words = cb_load_16_bytes(row, run);
    weights.low = cb_widen_16_bits(format, words.x, words.y);
    weights.high = cb_widen_16_bits(format, words.z, words.w);
  }
  return weights;
}

inline CbRun cb_weight_run(uint format, constant CbMatrix& matrix, CbRow row, uint run,
                           device const uint* codebook) {
  if (format == cb_f32 || format == cb_bf16 || format == cb_f16 || format == cb_lattice) {
    return cb_uncoded_run(format, row, run, codebook);
  }
  return cb_integer_run(format, matrix, row, run);
}

// Format 6's rotation of an input. A group of 256 threads for each row.
kernel void cb_rotate(constant CbRowsArguments& args [[buffer(0)]],
                      device const float* x [[buffer(1)]],
                      device const float* factors [[buffer(2)]], device float* out [[buffer(3)]],
                      uint row [[threadgroup_position_in_grid]],
                      uint id [[thread_index_in_threadgroup]]) {
  x += ulong(row) * args.x_stride;
  out += ulong(row) * args.out_stride;
  for (uint i = id; i < args.cols; i += cb_row_threads) {
    out[i] = x[i] * factors[i];
  }
  for (uint left = args.cols; left > 0;) {
    uint tile = min(left & (0u - left), 32768u);
    for (uint span = 1; span < tile; span *= 2) {
      threadgroup_barrier(mem_flags::mem_device);
      for (uint pair = id; pair < tile / 2; pair += cb_row_threads) {
        uint i = pair / span * 2 * span + pair % span;
        float low = out[i];
        float high = out[i + span];
        out[i] = low + high;
        out[i + span] = low - high;
      }
    }
    out += tile;
    left -= tile;
  }
}
