// For a device whose fma rounds once, and for fast arithmetic on any.

T msl_fma<T : __BuiltinFloatingPointType>(T a, T b, T c) {
  return fma(a, b, c);
}

vector<T, N> msl_fma<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> a, vector<T, N> b,
                                                                  vector<T, N> c) {
  return fma(a, b, c);
}

void keep_flushes() {}
