// metal/matrix_units.metal on cooperative matrices. That file says what each name means.

using namespace linalg;

// A load takes rows at a fixed distance, which must be an odd number of cells to meet all banks.
static const uint cb_room_of_four = 5;
static const uint kRowWords = 4 * cb_room_of_four;

typealias Left = CoopMat<half, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixA>;
typealias Right = CoopMat<half, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixB>;
typealias CbSums = CoopMat<float, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixAccumulator>;

// The two uses have types of their own, and only one is ever set.
struct CbOperand {
  Left left;
  Right right;
};

// Vulkan does not say which lane holds which element. This takes them to lie as NVIDIA's driver has
// them: a lane's pairs of the upper left part, the upper right, the lower left and the lower right.
// In the right operand the lower left comes second. The right half of the product is not used.
float4 multiply_fragments(uint4 left, uint2 right, float4 sums) {
  Left a = Left(half(0.0f));
  Right b = Right(half(0.0f));
  CbSums c = CbSums(0.0f);
  [ForceUnroll]
  for (uint i = 0; i < 4; ++i) {
    a[2 * i] = as_type<half2>(left.xzyw[i]).x;
    a[2 * i + 1] = as_type<half2>(left.xzyw[i]).y;
    b[i] = as_type<half2>(right[i / 2])[i % 2];
    c[i / 2 * 4 + i % 2] = sums[i];
  }
  c = coopMatMulAdd<float, false>(a, b, c);
  return float4(c[0], c[1], c[4], c[5]);
}

float4 cb_multiply_tile(uint4 left, uint2 right, float4 sums) {
  return (kFindings & kKnownFragments) != 0 ? multiply_fragments(left, right, sums)
                                            : multiply_tile_plainly(left, right, sums);
}

uint cb_panel_place(uint rows, uint row, uint run) {
  return (run / 4 * rows + row) * cb_room_of_four + run % 4;
}

CbOperand cb_load_left(Shared<uint4> panel, uint rows, uint first_row, uint first_run, uint lane) {
  uint at = (panel + cb_panel_place(rows, first_row, first_run)).at;
  return CbOperand(Left.Load<CoopMatMatrixLayout.RowMajor>(arena, at, kRowWords), Right(half(0.0f)));
}

CbOperand cb_load_right(Shared<uint4> panel, uint rows, uint first_row, uint first_run, uint lane) {
  uint at = (panel + cb_panel_place(rows, first_row, first_run)).at;
  return CbOperand(Left(half(0.0f)),
                   Right.Load<CoopMatMatrixLayout.ColumnMajor>(arena, at, kRowWords));
}

CbOperand cb_load_right_by_runs(Shared<uint4> panel, uint rows, uint first_row, uint first_run,
                                uint lane) {
  uint at = (panel + cb_panel_place(rows, first_row, first_run)).at;
  return CbOperand(Left(half(0.0f)), Right.Load<CoopMatMatrixLayout.RowMajor>(arena, at, kRowWords));
}

void cb_clear_sums(out CbSums sums) {
  sums = CbSums(0.0f);
}

void cb_multiply_add(CbOperand left, CbOperand right, inout CbSums sums) {
  sums = coopMatMulAdd<float, false>(left.left, right.right, sums);
}

// A tile's factors are one column, which a load with no stride repeats.
void cb_store_factor(float factor, Shared<float> factors, uint id) {
  if (id % 8 == 0) {
    factors[id / 128 * 128 + id / 8 % 16] = factor;
  }
}

void cb_scale_rows(inout CbSums sums, Shared<float> factors, uint lane) {
  sums = sums * CbSums.Load<CoopMatMatrixLayout.ColumnMajor>(arena, factors.at, 0);
}

void cb_store_sums(CbSums sums, Shared<float> results, uint stride, uint lane) {
  sums.Store<CoopMatMatrixLayout.RowMajor>(arena, results.at, stride);
}

// Small integers, whose products are exact in either way.
bool has_known_fragments() {
  uint words[6];
  [ForceUnroll]
  for (uint i = 0; i < 6; ++i) {
    uint seed = (6 * thread_id + i + 1) * 2654435761u;
    words[i] = as_type<uint>(half2(float2(float(seed >> 27), float((seed >> 19) % 32))));
  }
  uint4 left = uint4(words[0], words[1], words[2], words[3]);
  uint2 right = uint2(words[4], words[5]);
  float4 sums = float4(0.0f, 1.0f, 2.0f, 3.0f) + float(4 * thread_id);
  if (Left.GetLength() != 8 || Right.GetLength() != 8 || CbSums.GetLength() != 8) {
    return false;
  }
  uint differs =
      all(multiply_fragments(left, right, sums) == multiply_tile_plainly(left, right, sums)) ? 0 : 1;
  for (uint distance = 1; distance < 32; distance *= 2) {
    differs |= simd_shuffle_xor(differs, distance);
  }
  return differs == 0;
}
