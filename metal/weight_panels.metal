// Weights as halves, on their way to the matrix units.
//
// Four lanes share a row, and each has one of a step's four groups. A step is taken in four
// stages, of one run from each group, so a lane's codes are contiguous and have one scale.
// A half has a narrow range, so each row is first divided by a power of two that suits it.

constant uint cb_other_format = 0xFFFFu;       // one without codes and scales
constant uint cb_least_unit_bits = 27u << 23;  // 2^-100, whose inverse leaves room for a factor

// A lane's part in one row.
struct CbWeightFeed {
  CbRow row;
  float factor;  // on the row's scales, or on the weights of the other formats
  uint4 codes;   // as fetched, like the next
  uint scale_bits;
  // In their place, for a format in pieces:
  CbSlice slice;
  uint4 header;
  uint side_factors[2];  // as halves
};

// What the row's largest scale or weight is brought near to.
inline float cb_weight_reach(uint format) {
  if (format == cb_fp8 || format == cb_other_format || format == cb_any_blocks ||
      cb_is_in_pieces(format)) {
    return 16384.0f;
  }
  return format == cb_mxfp4 ? 32768.0f : 128.0f;
}

template <uint kFormat>
inline float cb_row_factor(constant CbMatrix& matrix, CbRow row, device const uint* codebook,
                           uint lane) {
  uint largest = cb_least_unit_bits;
  if (kFormat == cb_other_format) {
    for (uint run = lane % 4; run < matrix.cols / 8; run += 4) {
      CbRun weights = cb_uncoded_run(matrix.format, row, run, codebook);
      largest = max(largest, cb_largest_of_run(weights));
    }
  } else if (kFormat == cb_any_blocks) {
    // No scale is for fewer than two runs, and no code is wider than a byte.
#pragma unroll 1
    for (uint run = lane % 4 * 2; run < matrix.cols / 8; run += 8) {
      CbByteRun read = cb_read_run(matrix, row, run, codebook);
      largest = max(largest, cb_bound_of(float2(read.scale, read.offset), 255.0f));
    }
  } else {
    bool by_block = cb_is_in_pieces(kFormat) && !cb_is_affine(kFormat);
    uint groups = by_block ? matrix.cols / 256 : cb_ceil_div(matrix.cols, matrix.group);
    for (uint first = lane % 4; first < groups; first += 32) {
#pragma unroll
      for (uint i = 0; i < 8; ++i) {
        uint group = min(first + 4 * i, groups - 1);
        largest =
            max(largest,
                cb_is_in_pieces(kFormat)
                    ? cb_outer_bound(kFormat, matrix, row, group)
                    : cb_magnitude(cb_scale_value(kFormat, cb_scale_bits(kFormat, row, group))));
      }
    }
  }
  return cb_weight_reach(kFormat) / as_type<float>(cb_largest_of_lanes(largest, 4) & 0x7F800000u);
}

// What undoes the factor in a result.
inline float cb_row_unit(uint format, float factor) {
  return cb_code_unit(format) / factor;
}

// Starts the loads that a stage needs. Nothing here waits for them.
template <uint kFormat>
inline void cb_fetch_weights(constant CbMatrix& matrix, uint group, uint stage,
                             thread CbWeightFeed& feed) {
  if (kFormat == cb_other_format || kFormat == cb_any_blocks) {
    return;
  }
  if (cb_is_in_pieces(kFormat)) {
    CbRow row = feed.row;
    row.aligned = false;  // which saves a branch
    if (stage == 0) {
      feed.header = cb_fetch_header(kFormat, matrix, row, group);
    }
    if (stage % 2 == 0) {
      feed.slice = cb_fetch_slice(kFormat, row, group, stage / 2);
    }
    return;
  }
  if (stage == 0) {
    feed.scale_bits = cb_scale_bits(kFormat, feed.row, cb_group_of(kFormat, matrix, 32 * group));
  }
  if (cb_has_byte_codes(kFormat)) {
    uint2 words = cb_load<uint2>(feed.row.codes, 4 * group + stage);
    feed.codes.x = words.x;
    feed.codes.y = words.y;
  } else if (stage == 0) {
    feed.codes = cb_load_16_bytes(feed.row, group);
  }
}

inline uint cb_word(uint4 words, uint index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// Codes of 4 bits need only the first word.
template <uint kFormat>
inline uint4 cb_scaled_run(uint first, uint second, float scale) {
  CbCodePairs codes = cb_has_byte_codes(kFormat) ? cb_unpack_bytes(kFormat, first, second)
                                                 : cb_unpack_nibbles(kFormat, first);
  if (kFormat == cb_fp8) {
    scale = cb_nan_if_marked(cb_fp8_nan_marks(first, second), scale);
  }
  half2 scales = half2(float2(scale, scale));
  return uint4(as_type<uint>(codes.pairs[0] * scales), as_type<uint>(codes.pairs[1] * scales),
               as_type<uint>(codes.pairs[2] * scales), as_type<uint>(codes.pairs[3] * scales));
}

template <uint kFormat>
inline uint4 cb_weight_cell(constant CbMatrix& matrix, device const uint* codebook, uint group,
                            uint stage, thread CbWeightFeed& feed) {
  if (kFormat == cb_any_blocks) {
    CbByteRun run = cb_read_run(matrix, feed.row, 4 * group + stage, codebook);
    return cb_pack_run(cb_weights_of(run), feed.factor);
  }
  if (cb_is_in_pieces(kFormat)) {
#pragma unroll
    for (uint side = 0; side < 2; ++side) {
      if (stage == 0) {
        float2 factors = cb_side_factors(kFormat, matrix, feed.header, group, side) * feed.factor;
        feed.side_factors[side] = cb_pack_halves(factors.x, factors.y);
      }
    }
    return cb_side_weights(kFormat, feed.slice, group, stage % 2, feed.side_factors[stage % 2]);
  }
  if (kFormat == cb_other_format) {
    CbRun weights = cb_uncoded_run(matrix.format, feed.row, 4 * group + stage, codebook);
    return cb_pack_run(weights, feed.factor);
  }
  float scale = cb_scale_value(kFormat, feed.scale_bits) * feed.factor;
  uint first = cb_has_byte_codes(kFormat) ? feed.codes.x : cb_word(feed.codes, stage);
  return cb_scaled_run<kFormat>(first, feed.codes.y, scale);
}
