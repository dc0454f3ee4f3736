// For a device whose own fma and denormals will do. careful.slang is for the others.

T msl_fma<T : __BuiltinFloatingPointType>(T a, T b, T c) {
  return fma(a, b, c);
}

vector<T, N> msl_fma<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> a, vector<T, N> b,
                                                                  vector<T, N> c) {
  return fma(a, b, c);
}

void keep_flushes() {}
