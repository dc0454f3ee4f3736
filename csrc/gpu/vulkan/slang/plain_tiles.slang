// metal/matrix_units.metal for a device that has none. That file says what each name means.
//
// A lane has four neighbouring columns of rows lane / 4 and eight on.

static const uint cb_room_of_four = 4;

// It stays in its panel, and is read as it is multiplied.
struct CbOperand {
  Shared<uint4> first;
  uint rows;
  bool by_runs;
};

struct CbSums {
  float4 upper;
  float4 lower;
};

float4 cb_multiply_tile(uint4 left, uint2 right, float4 sums) {
  return multiply_tile_plainly(left, right, sums);
}

uint cb_panel_place(uint rows, uint row, uint run) {
  return run * rows + row;
}

CbOperand cb_load_left(Shared<uint4> panel, uint rows, uint first_row, uint first_run, uint lane) {
  return CbOperand(panel + cb_panel_place(rows, first_row + lane / 4, first_run), rows, false);
}

CbOperand cb_load_right(Shared<uint4> panel, uint rows, uint first_row, uint first_run, uint lane) {
  return CbOperand(panel + cb_panel_place(rows, first_row + lane % 4 * 4, first_run), rows, false);
}

CbOperand cb_load_right_by_runs(Shared<uint4> panel, uint rows, uint first_row, uint first_run,
                                uint lane) {
  uint cell = (panel + cb_panel_place(rows, first_row, first_run + lane % 4 / 2)).at;
  return CbOperand(Shared<uint4>(cell + lane % 2 * 2), rows, true);
}

void cb_clear_sums(out CbSums sums) {
  sums = CbSums(float4(0.0f), float4(0.0f));
}

float4 four_halves(CbOperand operand, uint row, uint quad) {
  uint2 words = uint2.read((operand.first + cb_panel_place(operand.rows, row, quad / 2)).at +
                           quad % 2 * 2);
  return float4(as_type<half4>(words));
}

void cb_multiply_add(CbOperand left, CbOperand right, inout CbSums sums) {
  [loop]
  for (uint quad = 0; quad < 4; ++quad) {
    float4 upper = four_halves(left, 0, quad);
    float4 lower = four_halves(left, 8, quad);
    float4 fours[4];
    [unroll]
    for (uint i = 0; i < 4; ++i) {
      fours[i] = right.by_runs ? four_halves(right, 4 * quad + i, 0) : four_halves(right, i, quad);
    }
    [unroll]
    for (uint i = 0; i < 4; ++i) {
      float4 cols =
          right.by_runs ? fours[i] : float4(fours[0][i], fours[1][i], fours[2][i], fours[3][i]);
      sums.upper = fma(float4(upper[i]), cols, sums.upper);
      sums.lower = fma(float4(lower[i]), cols, sums.lower);
    }
  }
}

void cb_store_factor(float factor, Shared<float> factors, uint id) {
  factors[id] = factor;
}

void cb_scale_rows(inout CbSums sums, Shared<float> factors, uint lane) {
  sums.upper *= factors[lane / 4 * 8];
  sums.lower *= factors[lane / 4 * 8 + 64];
}

void cb_store_sums(CbSums sums, Shared<float> results, uint stride, uint lane) {
  uint at = (results + (lane / 4 * stride + lane % 4 * 4)).at;
  sums.upper.write(at);
  sums.lower.write(at + 8 * stride);
}

bool has_known_fragments() {
  return false;
}
