// For a device whose fma rounds twice, and for exact arithmetic on one that keeps denormals.

// cmake/spirv.py puts these around every operation on floats.
float flush(float x) {
  uint bits = asuint(x);
  return asfloat((bits & 0x7F800000u) == 0u ? bits & 0x80000000u : bits);
}

float2 flush_2(float2 x) {
  return float2(flush(x.x), flush(x.y));
}

float4 flush_4(float4 x) {
  return float4(flush_2(x.xy), flush_2(x.zw));
}

// Slang leaves out a function that nothing calls.
void keep_flushes() {
  static float4 unused;
  unused = flush_4(unused);
}

// The product is exact in float64. The sum is rounded to an odd number if it is not exact, so that
// its second rounding gives what a single one would.
float msl_fma(float a, float b, float c) {
  if ((kFindings & kFusesFma) != 0) {
    return fma(a, b, c);
  }
  double product = double(a) * double(b);
  double addend = double(c);
  double sum = product + addend;
  double part = sum - product;
  double lost = (product - (sum - part)) + (addend - part);
  ulong bits = as_type<ulong>(sum);
  ulong truncated = (lost < 0.0l) != (sum < 0.0l) ? bits - 1 : bits;
  return float(abs(lost) > 0.0l ? as_type<double>(truncated | 1) : sum);
}

float2 msl_fma(float2 a, float2 b, float2 c) {
  return float2(msl_fma(a.x, b.x, c.x), msl_fma(a.y, b.y, c.y));
}

float4 msl_fma(float4 a, float4 b, float4 c) {
  return float4(msl_fma(a.xy, b.xy, c.xy), msl_fma(a.zw, b.zw, c.zw));
}

// Only fast arithmetic has it.
half2 msl_fma(half2 a, half2 b, half2 c) {
  return fma(a, b, c);
}
