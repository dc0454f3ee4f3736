// The elementary functions, defined once so that every backend rounds them alike.
//
// This text is both C++ and Metal Shading Language, so it includes nothing. Whoever includes it
// supplies `uint`, `ulong`, `fma`, `sqrt` and `as_type`. It has no branches that a compiler cannot
// turn into selects, and a NaN argument gives a NaN result.

// e^x = power * (1 + excess), where power is a power of two.
struct CbExpParts {
  float power;
  float excess;
};

// For x in [-87, 88].
inline CbExpParts cb_exp_parts(float x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  float shifted = fma(x, 1.44269502f, 12582912.0f);
  float exponent = shifted - 12582912.0f;
  // ln 2 in two parts, the first so short that its product is exact.
  float rest = fma(exponent, 2.12194440e-4f, fma(exponent, -0.693359375f, x));
  float series = fma(rest, 1.98412701e-4f, 1.38888892e-3f);  // Taylor's, from 1/7! down
  series = fma(rest, series, 8.33333377e-3f);
  series = fma(rest, series, 4.16666679e-2f);
  series = fma(rest, series, 0.166666672f);
  series = fma(rest, series, 0.5f);
  CbExpParts parts;
  parts.power = as_type<float>((as_type<uint>(shifted) << 23) + 0x3F800000u);
  parts.excess = fma(rest * rest, series, rest);
  return parts;
}

// Zero below -87, and e^88 above 88.
inline float cb_exp(float x) {
  float capped = x > 88.0f ? 88.0f : x;
  CbExpParts parts = cb_exp_parts(capped < -87.0f ? -87.0f : capped);
  return x < -87.0f ? 0.0f : (parts.excess + 1.0f) * parts.power;
}

inline float cb_sigmoid(float x) {
  return 1.0f / (1.0f + cb_exp(-x));
}

// sigmoid(x) / e^shift, which does not vanish for a very negative x that is near the shift.
inline float cb_lifted_sigmoid(float x, float shift) {
  return 1.0f / (cb_exp(shift) + cb_exp(shift - x));
}

inline float cb_silu(float x) {
  return x * cb_sigmoid(x);
}

// Through e^2x - 1, which keeps its relative accuracy near zero.
inline float cb_tanh(float x) {
  float doubled = x < 0.0f ? -2.0f * x : 2.0f * x;
  CbExpParts parts = cb_exp_parts(doubled > 40.0f ? 40.0f : doubled);
  float growth = fma(parts.power, parts.excess, parts.power - 1.0f);
  float magnitude = growth / (growth + 2.0f);
  return x < 0.0f ? -magnitude : magnitude;
}

// An infinity comes only from a damaged weight, which a cap must not hide.
inline float cb_nan_unless_finite(float first, float second) {
  return fma(first, 0.0f, second * 0.0f);
}

inline float cb_soft_clamp(float x, float limit) {
  return fma(limit, cb_tanh(x / limit), x * 0.0f);
}

// 1 + tanh(y) is 2 * sigmoid(2y). The factors are 2 * sqrt(2 / pi), and 0.044715 times that.
inline float cb_gelu(float x) {
  return x * cb_sigmoid(x * fma(x * x, 7.13548163e-2f, 1.59576912f));
}

inline float cb_situ(float gate, float up, float gate_cap, float up_cap) {
  float capped_gate = gate_cap * cb_tanh(gate / gate_cap);
  float capped_up = fma(up_cap, cb_tanh(up / up_cap), cb_nan_unless_finite(gate, up));
  return capped_gate * cb_sigmoid(gate) * capped_up;
}

inline float cb_inverse_rms(float sum_of_squares, uint count, float epsilon) {
  return 1.0f / sqrt(sum_of_squares / float(count) + epsilon);
}

inline float cb_inverse_length(float sum_of_squares) {
  return 1.0f / sqrt(sum_of_squares + 1e-6f);
}

// base + ln(1 + u), for u from 0 to 1. The logarithm is twice the series of atanh(u / (2 + u)).
inline float cb_add_log1p(float base, float u) {
  float ratio = u / (2.0f + u);  // at most 1/3
  float square = ratio * ratio;
  float series = fma(square, 6.66666701e-2f, 7.69230798e-2f);  // from 1/15 down
  series = fma(square, series, 9.09090936e-2f);
  series = fma(square, series, 0.111111112f);
  series = fma(square, series, 0.142857149f);
  series = fma(square, series, 0.200000003f);
  series = fma(square, series, 0.333333343f);
  return fma(2.0f * ratio, fma(square, series, 1.0f), base);
}

// ln(1 + e^x)
inline float cb_softplus(float x) {
  return cb_add_log1p(x > 0.0f ? x : 0.0f, cb_exp(x < 0.0f ? x : -x));
}

inline float cb_position_factor(uint position, float slope, float least) {
  float ratio = float(position + 1u) / least;
  uint bits = as_type<uint>(ratio > 1.0f ? ratio : 1.0f);
  float mantissa = as_type<float>((bits & 0x007FFFFFu) | 0x3F800000u);
  return fma(slope, cb_add_log1p(float((bits >> 23) - 127u) * 0.693147182f, mantissa - 1.0f), 1.0f);
}

inline bool cb_is_unbounded(float log_floor) {
  return as_type<uint>(log_floor) == 0xFF800000u;  // minus infinity
}

// KDA's factor on the state, between e^log_floor and 1.
inline float cb_kda_decay(float logit, float bias, float rate, float log_floor) {
  return cb_exp(log_floor * cb_sigmoid(rate * (logit + bias)));
}

inline float cb_kda_unbounded_decay(float logit, float bias, float rate) {
  return cb_exp(-rate * cb_softplus(logit + bias));
}

inline float cb_clamp(float x, float limit) {
  return x > limit ? limit : x < -limit ? -limit : x;
}

inline float cb_limited_silu(float gate, float up, float gate_cap, float up_cap) {
  float capped = gate > gate_cap ? gate_cap : gate;
  float factor = cb_clamp(up, up_cap) + (1.0f + cb_nan_unless_finite(gate, up));
  return capped * cb_sigmoid(1.702f * capped) * factor;
}

// An integer that sorts as the float does, so that a choice among NaNs is still a choice.
inline uint cb_sort_key(float x) {
  uint bits = as_type<uint>(x + 0.0f);  // the sum makes -0 equal to 0
  return (bits & 0x80000000u) != 0u ? ~bits : bits | 0x80000000u;
}

struct CbTurn {
  float cosine;
  float sine;
};

// The angle position * frequency. The frequency is in 2^-64 of a turn, so whole turns drop out of
// the integer product and far positions lose no accuracy.
inline CbTurn cb_turn(uint position, ulong frequency) {
  uint turn = uint((ulong(position) * frequency) >> 32);
  uint quadrant = (turn + 0x20000000u) >> 30;
  float angle = float(as_type<int>(turn - (quadrant << 30))) * 1.46291812e-9f;  // within pi/4
  float square = angle * angle;
  float sine = fma(square, 2.75573188e-6f, -1.98412701e-4f);
  sine = fma(square, sine, 8.33333377e-3f);
  sine = fma(square, sine, -0.166666672f);
  sine = fma(square * angle, sine, angle);
  float cosine = fma(square, 2.48015876e-5f, -1.38888892e-3f);
  cosine = fma(square, cosine, 4.16666679e-2f);
  cosine = fma(square, cosine, -0.5f);
  cosine = fma(square, cosine, 1.0f);

  bool odd = (quadrant & 1u) != 0u;
  float sign = (quadrant & 2u) != 0u ? -1.0f : 1.0f;
  CbTurn result;
  result.cosine = sign * (odd ? -sine : cosine);
  result.sine = sign * (odd ? cosine : sine);
  return result;
}

// Whether x is finite, and yet rounds to an infinite half.
inline bool cb_overflows_half(float x) {
  uint magnitude = as_type<uint>(x) & 0x7FFFFFFFu;
  return magnitude >= as_type<uint>(65520.0f) && magnitude < 0x7F800000u;
}
