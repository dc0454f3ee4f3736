// The common formats of GGUF and MLX as halves, for the tuned kernels: Q4_K, Q5_K, Q6_K, IQ4_XS,
// and affine codes of 4 or 8 bits with scales of 16.
//
// A lane takes a piece of 32 weights, whose codes lie side by side. In GGUF those are not always
// neighbouring columns, but they are four whole runs of one step. Run i of a piece is side i % 2 of
// its slice i / 2, and each side has one scale and one offset.
//
// Codes are counted from the middle of their range, and the offset is moved to match. Otherwise the
// two would be large and cancel, and leave the roundings of both in a small weight.

inline bool cb_is_affine(uint format) {
  return format == cb_affine4 || format == cb_affine8;
}

inline bool cb_has_six_bit_factors(uint format) {
  return format == cb_q4_k || format == cb_q5_k;
}

inline bool cb_is_in_pieces(uint format) {
  return cb_is_affine(format) || cb_has_six_bit_factors(format) || format == cb_q6_k ||
         format == cb_iq4_xs;
}

inline bool cb_has_offsets(uint format) {
  return cb_is_affine(format) || cb_has_six_bit_factors(format);
}

// The templates take an affine format with scales in F16 as its twin in BF16.
inline uint cb_piece_format(uint format) {
  return format == cb_affine4 + 1 || format == cb_affine8 + 1 ? format - 1 : format;
}

// Also the largest magnitude of a code that is counted from it.
inline uint cb_middle_code(uint format) {
  if (format == cb_q4_k || format == cb_affine4) {
    return 8;
  }
  return format == cb_q5_k ? 16 : format == cb_q6_k ? 32 : 128;
}

// With its share of a block's header.
inline uint cb_piece_bytes(uint format) {
  if (cb_is_affine(format)) {
    return format == cb_affine4 ? 16 : 32;
  }
  return format == cb_q4_k ? 18 : format == cb_q5_k ? 22 : format == cb_q6_k ? 26 : 17;
}

struct CbRunPlace {
  uint group;  // of 32 columns
  uint run;    // within it
};

// The columns of run i. In a format without pieces, a lane takes a group as it is.
inline CbRunPlace cb_run_place(uint format, uint piece, uint i) {
  CbRunPlace place = {piece, i};
  if (cb_has_six_bit_factors(format) || format == cb_q6_k) {
    place.group =
        format == cb_q6_k ? piece / 4 * 4 + piece / 2 % 2 + i % 2 * 2 : piece / 2 * 2 + i % 2;
    place.run = piece % 2 * 2 + i / 2;
  } else if (format == cb_iq4_xs || format == cb_affine8) {
    place.run = i % 2 * 2 + i / 2;
  }
  return place;
}

// Where a piece's block starts in its row.
inline uint cb_block_start(uint format, uint piece) {
  return piece / 8 * 8 * cb_piece_bytes(format);
}

inline uint cb_codes_start(uint format, uint piece) {
  if (cb_is_affine(format)) {
    return piece * cb_piece_bytes(format);
  }
  uint first = format == cb_q4_k ? 16 : format == cb_q5_k ? 48 : format == cb_q6_k ? 0 : 8;
  return cb_block_start(format, piece) + first + piece % 8 * 16;
}

// Some formats have 16 bytes more: the codes' high bits, or the second side.
inline bool cb_has_more(uint format) {
  return format == cb_q5_k || format == cb_q6_k || format == cb_affine8;
}

inline uint cb_more_start(uint format, uint piece) {
  if (format == cb_affine8) {
    return 32 * piece + 16;
  }
  uint first = format == cb_q5_k ? 16 : 128 + piece / 4 % 2 * 32;
  return cb_block_start(format, piece) + first + piece % 2 * 16;
}

struct CbSlice {
  uint2 codes;
  uint2 more;
};

// As fetched.
struct CbPiece {
  CbSlice slices[2];
  uint4 header;
};

inline uint4 cb_load_16_from(uint format, CbRow row, uint start) {
  row.codes += start;
  row.aligned = row.aligned && format != cb_iq4_xs;
  return cb_load_16_bytes(row, 0);
}

// The bits from which a piece's scales and offsets follow.
inline uint4 cb_fetch_header(uint format, constant CbMatrix& matrix, CbRow row, uint piece) {
  if (cb_is_affine(format)) {
    uint2 bits = cb_affine_bits(matrix, row, cb_affine_group(matrix, piece));
    return uint4(bits.x, bits.y, 0u, 0u);
  }
  uint start = cb_block_start(format, piece);
  if (cb_has_six_bit_factors(format)) {
    return cb_load_16_from(format, row, start);
  }
  bool is_q6 = format == cb_q6_k;
  uint2 words = cb_fetch<uint2>(row.once, row.codes + start, is_q6 ? 24 + piece / 4 % 2 : 0);
  return uint4(words.x, words.y, is_q6 ? uint(cb_load<ushort>(row.scales, piece / 8)) : 0u, 0u);
}

inline CbSlice cb_fetch_slice(uint format, CbRow row, uint piece, uint index) {
  CbSlice slice = {};
  slice.codes = cb_load<uint2>(row.codes + cb_codes_start(format, piece), index);
  if (cb_has_more(format)) {
    slice.more = cb_load<uint2>(row.codes + cb_more_start(format, piece), index);
  }
  return slice;
}

template <uint kFormat, bool kAligned>
inline void cb_fetch_pieces_as(constant CbMatrix& matrix, thread const CbRow* rows, uint piece,
                               thread CbPiece* pieces) {
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    CbRow row = rows[i];
    row.aligned = kAligned;
    pieces[i].header = cb_fetch_header(kFormat, matrix, row, piece);
    uint4 codes = cb_load_16_from(kFormat, row, cb_codes_start(kFormat, piece));
    uint4 more = cb_has_more(kFormat) ? cb_load_16_from(kFormat, row, cb_more_start(kFormat, piece))
                                      : uint4(0u);
    pieces[i].slices[0].codes = uint2(codes.x, codes.y);
    pieces[i].slices[1].codes = uint2(codes.z, codes.w);
    pieces[i].slices[0].more = uint2(more.x, more.y);
    pieces[i].slices[1].more = uint2(more.z, more.w);
  }
}

// Of four rows. Only one branch stands before the loads, and none between them.
template <uint kFormat>
inline void cb_fetch_pieces(constant CbMatrix& matrix, thread const CbRow* rows, uint piece,
                            thread CbPiece* pieces) {
  if (rows[0].aligned) {
    cb_fetch_pieces_as<kFormat, true>(matrix, rows, piece, pieces);
  } else {
    cb_fetch_pieces_as<kFormat, false>(matrix, rows, piece, pieces);
  }
}

// The scale and the offset.
inline float2 cb_side_factors(uint format, constant CbMatrix& matrix, uint4 header, uint piece,
                              uint side) {
  if (format == cb_q6_k) {
    uint number = (side == 0 ? header.x : header.y) >> (piece % 4 * 8);
    return float2(cb_half_value(header.z) * cb_signed_byte(number), 0.0f);
  }
  if (format == cb_iq4_xs) {
    return float2(cb_iq4_xs_scale(uint2(header.x, header.y), piece % 8), 0.0f);
  }
  float2 factors = cb_is_affine(format) ? cb_affine_factors(matrix, uint2(header.x, header.y))
                                        : cb_six_bit_factors(header, piece % 8 / 2, side);
  return float2(factors.x, fma(factors.x, float(cb_middle_code(format)), factors.y));
}

inline CbCodePairs cb_side_codes(uint format, CbSlice slice, uint piece, uint side) {
  if (format == cb_affine4) {
    return cb_unpack_nibbles(cb_q4, side == 0 ? slice.codes.x : slice.codes.y);
  }
  if (format == cb_q4_k) {
    CbCodePairs low = cb_unpack_nibbles(cb_q4, cb_low_halves(slice.codes.x, slice.codes.y));
    CbCodePairs high = cb_unpack_nibbles(cb_q4, cb_high_halves(slice.codes.x, slice.codes.y));
    CbCodePairs codes = {
        {low.pairs[side], low.pairs[2 + side], high.pairs[side], high.pairs[2 + side]}};
    return codes;
  }
  uint2 bytes;
  if (format == cb_affine8) {
    bytes = side == 0 ? slice.codes : slice.more;
  } else if (format == cb_iq4_xs) {
    bytes = cb_iq4_codes(slice.codes, side == 1);
  } else {
    uint2 high = format == cb_q5_k ? cb_bits_of_bytes(slice.more, piece % 8 / 2 * 2 + side, 1)
                                   : cb_bits_of_bytes(slice.more, piece / 2 % 2 * 2 + 4 * side, 2);
    bytes = cb_bits_of_bytes(slice.codes, 4 * side, 4) + high * 16u;
  }
  return cb_byte_pairs(bytes, cb_middle_code(format));
}

// No weight exceeds this, nor either of its two terms. It is a magnitude's bits.
inline uint cb_bound_of(float2 factors, float largest_code) {
  return cb_magnitude(fma(abs(factors.x), largest_code, abs(factors.y)));
}

// The same for all of a block or of an affine group, at the cost of one or two loads.
inline uint cb_outer_bound(uint format, constant CbMatrix& matrix, CbRow row, uint index) {
  float middle = float(cb_middle_code(format));
  if (cb_is_affine(format)) {
    return cb_bound_of(cb_affine_factors(matrix, cb_affine_bits(matrix, row, index)), 2 * middle);
  }
  if (format == cb_q6_k) {
    return cb_magnitude(cb_half_at(row.scales, index) * (128 * middle));
  }
  float2 first = cb_two_halves(cb_load<uint>(row.codes + cb_block_start(format, 8 * index), 0));
  return format == cb_iq4_xs ? cb_magnitude(first.x * (32 * middle))
                             : cb_bound_of(first * 63.0f, 2 * middle);
}

// A side's weights for the matrix units. `factors` are its scale and its offset, as two halves.
inline uint4 cb_side_weights(uint format, CbSlice slice, uint piece, uint side, uint factors) {
  CbCodePairs codes = cb_side_codes(format, slice, piece, side);
  half2 both = as_type<half2>(factors);
  half2 scales = half2(both.x, both.x);
  half2 offsets = half2(both.y, both.y);
  return uint4(as_type<uint>(fma(codes.pairs[0], scales, offsets)),
               as_type<uint>(fma(codes.pairs[1], scales, offsets)),
               as_type<uint>(fma(codes.pairs[2], scales, offsets)),
               as_type<uint>(fma(codes.pairs[3], scales, offsets)));
}
