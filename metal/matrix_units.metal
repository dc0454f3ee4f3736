// Tiles of 16 by 16 on a GPU's matrix units. This is Metal's version, which the emulator runs too.
// CUDA and Vulkan have the same names, in csrc/gpu/cuda and csrc/gpu/vulkan/slang.
//
// Operands come from a panel in threadgroup memory. A cell of it is a run of eight halves of one
// row, and a tile takes two neighbouring runs of 16 rows. All lanes must make each call alike.

struct CbOperand {
  simdgroup_half8x8 parts[2][2];
};

struct CbSums {
  simdgroup_float8x8 parts[2][2];
};

constant uint cb_room_of_four = 4;  // cells that four runs of a row take, with any padding

// Where a cell is in a panel of `rows` rows, a multiple of 8.
inline uint cb_panel_place(uint rows, uint row, uint run) {
  return run * rows + row;
}

inline threadgroup const half* cb_panel_part(threadgroup const uint4* panel, uint rows, uint row,
                                             uint run) {
  return reinterpret_cast<threadgroup const half*>(panel + cb_panel_place(rows, row, run));
}

// Its rows become the rows of the sums.
inline CbOperand cb_load_left(threadgroup const uint4* panel, uint rows, uint first_row,
                              uint first_run, uint lane) {
  CbOperand left;
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    simdgroup_load(left.parts[i / 2][i % 2],
                   cb_panel_part(panel, rows, first_row + i / 2 * 8, first_run + i % 2), ulong(8),
                   ulong2(0, 0), false);
  }
  return left;
}

// Its rows become the columns of the sums.
inline CbOperand cb_load_right(threadgroup const uint4* panel, uint rows, uint first_row,
                               uint first_run, uint lane) {
  CbOperand right;
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    simdgroup_load(right.parts[i / 2][i % 2],
                   cb_panel_part(panel, rows, first_row + i % 2 * 8, first_run + i / 2), ulong(8),
                   ulong2(0, 0), true);
  }
  return right;
}

// Its runs become the columns of the sums.
inline CbOperand cb_load_right_by_runs(threadgroup const uint4* panel, uint rows, uint first_row,
                                       uint first_run, uint lane) {
  return cb_load_left(panel, rows, first_row, first_run, lane);
}

inline void cb_clear_sums(thread CbSums& sums) {
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    sums.parts[i / 2][i % 2] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  }
}

inline void cb_multiply_add(thread const CbOperand& left, thread const CbOperand& right,
                            thread CbSums& sums) {
#pragma unroll
  for (uint i = 0; i < 8; ++i) {
    uint inner = i / 4;
    uint row = i / 2 % 2;
    uint col = i % 2;
    simdgroup_multiply_accumulate(sums.parts[row][col], left.parts[row][inner],
                                  right.parts[inner][col], sums.parts[row][col]);
  }
}

// Thread `id` is one of eight that give the factor of row id / 8. A tile's factors take 128 floats:
// here [16, 8], with that of row r in column r % 8 and zeros beside it.
inline void cb_store_factor(float factor, threadgroup float* factors, uint id) {
  factors[id] = id % 8 == id / 8 % 8 ? factor : 0.0f;
}

inline void cb_scale_rows(thread CbSums& sums, threadgroup const float* factors, uint lane) {
#pragma unroll
  for (uint row = 0; row < 2; ++row) {
    simdgroup_float8x8 diagonal;
    simdgroup_load(diagonal, factors + 64 * row, ulong(8), ulong2(0, 0), false);
    simdgroup_multiply(sums.parts[row][0], diagonal, sums.parts[row][0]);
    simdgroup_multiply(sums.parts[row][1], diagonal, sums.parts[row][1]);
  }
}

// `stride` is even, and `out` aligned to 8 bytes.
inline void cb_store_sums(thread const CbSums& sums, threadgroup float* out, uint stride,
                          uint lane) {
#pragma unroll
  for (uint i = 0; i < 4; ++i) {
    simdgroup_store(sums.parts[i / 2][i % 2], out + i / 2 * 8 * stride + i % 2 * 8, ulong(stride),
                    ulong2(0, 0), false);
  }
}
