// Float weights to other formats.
#include "core/errors.h"
#include "core/lattice.h"
#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

// Weights beyond this would overflow a half-precision scale. No trained model comes near it.
constexpr float kLargestWeight = 65504.0f;

// Compares bit patterns, in which a NaN is larger than any number.
float largest_magnitude(const float* values, Index count) {
  uint largest = 0;
  for (Index i = 0; i < count; ++i) {
    largest = std::max(largest, as_type<uint>(values[i]) & 0x7FFFFFFF);
  }
  return as_type<float>(largest);
}

// To nearest with ties to even, for magnitudes below 2^22; then into [low, high].
template <typename Value>
Value round_within(Value value, Value low, Value high) {
  const Value rounded = (value + 12582912.0f) - 12582912.0f;
  const Value raised = rounded < low ? low : rounded;
  return raised > high ? high : raised;
}

void store_bytes(const float* codes, Index cols, std::uint8_t* out) {
  for (Index i = 0; i < cols; ++i) {
    out[i] = static_cast<std::uint8_t>(static_cast<int>(codes[i]));
  }
}

void store_nibbles(const float* codes, Index cols, std::uint8_t* out) {
  for (Index i = 0; i < cols / 2; ++i) {
    out[i] =
        static_cast<std::uint8_t>(static_cast<int>(codes[2 * i] + 16 * codes[2 * i + 1]) + 0x88);
  }
  if (cols % 2 == 1) {
    out[cols / 2] = static_cast<std::uint8_t>(static_cast<int>(codes[cols - 1]) + 8);
  }
}

// The three functions below replace a row's weights with their codes, and write the scales.

// Formats 1 and 4, as upstream's converter makes them.
void round_to_float_scales(float* row, const MatrixLayout& layout, float top,
                           std::uint8_t* scales) {
  for (Index start = 0; start < layout.cols; start += layout.group, scales += sizeof(float)) {
    const Index end = std::min(start + layout.group, layout.cols);
    const float scale = std::max(largest_magnitude(row + start, end - start) / top, 1e-8f);
    store(scales, scale);
    for (Index i = start; i < end; ++i) {
      row[i] = round_within(row[i] / scale, -top - 1, top);
    }
  }
}

void round_to_q8(float* row, Index cols, std::uint8_t* scales) {
  for (Index start = 0; start < cols; start += kScaleGroup, scales += 2) {
    const float largest = largest_magnitude(row + start, kScaleGroup);
    std::uint16_t half = float_to_half(largest / 127);
    // A small scale is a coarse subnormal. Rounded down, it would clip the largest weights.
    half += half_to_float(half) * 127.5f < largest ? 1 : 0;
    store(scales, half);
    const float inverse = half == 0 ? 0.0f : 1 / half_to_float(half);
    for (Index i = start; i < start + kScaleGroup; ++i) {
      row[i] = round_within(row[i] * inverse, -127.0f, 127.0f);
    }
  }
}

// The best of several scales for eight groups at once; lane g of weights[i] is weight i of group g.
Floats search_q4_scales(const Floats (&weights)[kScaleGroup]) {
  Floats extreme = {};
  for (const Floats weight : weights) {
    extreme = weight * weight > extreme * extreme ? weight : extreme;
  }
  Floats best_scale = {};
  Floats best_fit = {};
  // Codes run from -8 to 7, so the extreme weight goes to the negative end, or a little past it.
  for (const float reach : {-8.0f, -7.0f, -7.35f, -7.7f, -8.3f, -8.65f, -9.0f}) {
    const Floats inverse = extreme == 0 ? Floats{} : reach / extreme;
    Floats correlation = {};
    Floats energy = {};
    for (const Floats weight : weights) {
      const Floats code = round_within(weight * inverse, splat(-8), splat(7));
      correlation += code * weight;
      energy += code * code;
    }
    // Least squares gives the scale for these codes, and the error falls by `fit`.
    const Floats scale = energy == 0 ? Floats{} : correlation / energy;
    const Floats fit = scale * correlation;
    best_scale = fit > best_fit ? scale : best_scale;
    best_fit = fit > best_fit ? fit : best_fit;
  }
  return best_scale;
}

// The row is padded with zeros to a multiple of eight groups.
void round_to_q4(float* row, Index cols, std::uint8_t* scales) {
  for (Index start = 0; start < cols; start += kWidth * kScaleGroup) {
    Floats weights[kScaleGroup];
    for (Index i = 0; i < kScaleGroup; i += kWidth) {
      Floats square[kWidth];
      for (Index group = 0; group < kWidth; ++group) {
        square[group] = load(row + start + group * kScaleGroup + i);
      }
      transpose(square);
      std::copy_n(square, kWidth, weights + i);
    }
    const Floats best = search_q4_scales(weights);
    for (Index group = 0; group < kWidth && start + group * kScaleGroup < cols; ++group) {
      const std::uint16_t half = float_to_half(best[group]);
      store(scales + 2 * (start / kScaleGroup + group), half);
      const float scale = half_to_float(half);
      const float inverse = scale == 0 ? 0.0f : 1 / scale;
      float* values = row + start + group * kScaleGroup;
      for (Index i = 0; i < kScaleGroup; ++i) {
        values[i] = round_within(values[i] * inverse, -8.0f, 7.0f);
      }
    }
  }
}

void encode_row(float* values, const MutableMatrixView& target, Index row) {
  const MatrixLayout& layout = target.layout;
  switch (layout.format) {
    case Format::kInt8Row:
      round_to_float_scales(values, layout, 127, target.scales(row));
      return store_bytes(values, layout.cols, target.codes(row));
    case Format::kInt4Grouped:
      round_to_float_scales(values, layout, 7, target.scales(row));
      return store_nibbles(values, layout.cols, target.codes(row));
    case Format::kQ8:
      round_to_q8(values, layout.cols, target.scales(row));
      return store_bytes(values, layout.cols, target.codes(row));
    case Format::kQ4:
      round_to_q4(values, layout.cols, target.scales(row));
      return store_nibbles(values, layout.cols, target.codes(row));
    case Format::kLattice:
      return encode_lattice_row(values, layout.cols, target.codes(row));
    default:
      throw InputError(concat("[quantize] there is no encoder for ", info_of(layout.format).name));
  }
}

}  // namespace

void convert(const MatrixView& source, const MutableMatrixView& target) {
  const MatrixLayout& layout = target.layout;
  require(is_float(source.layout.format) && source.layout.rows == layout.rows &&
              source.layout.cols == layout.cols,
          "quantize", "float weights of the target's shape");
  const bool rotated = is_rotated(layout.format);
  const std::vector<float> factors = lattice::rotation_factors(rotated ? layout.cols : 0);
  std::vector<float> values(round_up(layout.cols, kWidth * kScaleGroup));
  for (Index row = 0; row < layout.rows; ++row) {
    decode_row(source, row, values.data());
    if (layout.format == Format::kF32) {
      std::memcpy(target.codes(row), values.data(), layout.code_row_bytes());
      continue;
    }
    const float largest = largest_magnitude(values.data(), layout.cols);
    require(largest <= kLargestWeight, "quantize", "finite weights of at most ", kLargestWeight,
            ", got ", largest);
    if (rotated) {
      rotate(values.data(), factors, values.data());
    }
    encode_row(values.data(), target, row);
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
