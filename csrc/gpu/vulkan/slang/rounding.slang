// Division and the square root as IEEE rounds them. Vulkan allows each an error of some units of
// the last place, so the device's result is only a start. Exact remainders then decide.

static const uint kOne = 0x3F800000u;
static const uint kMantissa = 0x007FFFFFu;

uint exponent_of(float x) {
  return (asuint(x) >> 23) & 255u;
}

bool is_normal(float x) {
  return exponent_of(x) - 1u < 254u;
}

float neighbour(float positive, int steps) {
  return asfloat(asint(positive) + steps);
}

float own_quotient(float a, float b) {
  return a / b;
}

// cmake/spirv.py sends every other division of floats here.
float divide(float a, float b) {
  if ((kFindings & kRoundsQuotients) != 0) {
    float own = own_quotient(a, b);
    return exponent_of(own) == 0u ? asfloat(asuint(own) & 0x80000000u) : own;
  }
  float top = asfloat((asuint(a) & kMantissa) | kOne);
  float bottom = asfloat((asuint(b) & kMantissa) | kOne);
  float inverse = own_quotient(1.0f, bottom);
  float near = top * inverse;
  near = msl_fma(msl_fma(-bottom, near, top), inverse, near);
  float rest = msl_fma(-bottom, near, top);
  float other = neighbour(near, rest > 0.0f ? 1 : -1);
  float quotient = abs(msl_fma(-bottom, other, top)) < abs(rest) ? other : near;

  int exponent = int(exponent_of(quotient) + exponent_of(a)) - int(exponent_of(b));
  uint bits = uint(exponent) << 23 | (asuint(quotient) & kMantissa);
  bool is_infinite = exponent > 254;
  bool is_zero = exponent < 1;
  if (!is_normal(a) || !is_normal(b)) {
    is_infinite = exponent_of(a) == 255u || exponent_of(b) == 0u;
    is_zero = exponent_of(a) == 0u || exponent_of(b) == 255u;
  }
  uint larger = max(asuint(a) & 0x7FFFFFFFu, asuint(b) & 0x7FFFFFFFu);
  bool is_nan = (is_infinite && is_zero) || larger > 0x7F800000u;
  bits = is_nan ? 0x7FC00000u : is_infinite ? 0x7F800000u : is_zero ? 0u : bits;
  return asfloat(bits | ((asuint(a) ^ asuint(b)) & 0x80000000u));
}

// Slang leaves out a function that nothing calls.
void keep_division() {
  static float unused;
  if (kThreads == 0) {
    unused = divide(unused, unused);
  }
}

float msl_sqrt(float x) {
  int halved = (int(exponent_of(x)) - 127) >> 1;
  float scaled = asfloat(asint(x) - (halved << 24));  // from 1 to 4
  float inverse = rsqrt(scaled);
  float near = scaled * inverse;
  near = msl_fma(msl_fma(-near, near, scaled), 0.5f * inverse, near);
  // Tuckerman's test: the product of two neighbours stands for the square of their middle.
  int steps = msl_fma(-near, neighbour(near, 1), scaled) > 0.0f     ? 1
              : msl_fma(-near, neighbour(near, -1), scaled) <= 0.0f ? -1
                                                                    : 0;
  return is_normal(x) && x > 0.0f ? neighbour(near, steps + (halved << 23)) : sqrt(x);
}
