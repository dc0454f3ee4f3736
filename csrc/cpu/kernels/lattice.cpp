// Format 6's rotation and encoder.
#include "core/lattice.h"

#include "core/codebooks.h"
#include "cpu/kernels/kernels.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

using lattice::kCodebookRows;

constexpr int kQuad = 4;       // weights for one codebook index
constexpr int kWordCols = 32;  // weights for one word of signs and sub-scale
constexpr int kWordQuads = kWordCols / kQuad;
constexpr int kSubScales = 16;

// The codebook by columns, so that a vector holds eight candidates.
struct Candidates {
  Candidates() {
    for (Index row = 0; row < kCodebookRows; ++row) {
      squares[row] = 0;
      for (int i = 0; i < kQuad; ++i) {
        values[i][row] = kCodebooks.iq3_xxs[row][i];
        squares[row] += values[i][row] * values[i][row];
      }
    }
  }

  float values[kQuad][kCodebookRows];
  float squares[kCodebookRows];
};

// The squared distance of one quad of magnitudes to scaled codebook rows, less its own square.
class Distances {
 public:
  void aim(const Candidates& candidates, const float* magnitudes) {
    squares_ = candidates.squares;
    for (Index row = 0; row < kCodebookRows; ++row) {
      float dot = 0;
      for (int i = 0; i < kQuad; ++i) {
        dot += magnitudes[i] * candidates.values[i][row];
      }
      doubled_dots_[row] = 2 * dot;
    }
  }

  float least(float scale) const {
    Floats lowest = splat(INFINITY);
    for (Index row = 0; row < kCodebookRows; row += kWidth) {
      const Floats distances = scale * (scale * load(squares_ + row) - load(doubled_dots_ + row));
      lowest = distances < lowest ? distances : lowest;
    }
    float least = lowest[0];
    for (int lane = 1; lane < kWidth; ++lane) {
      least = lowest[lane] < least ? lowest[lane] : least;
    }
    return least;
  }

  std::uint8_t nearest(float scale) const {
    const float wanted = least(scale);
    Index row = 0;
    while (row + 1 < kCodebookRows &&
           scale * (scale * squares_[row] - doubled_dots_[row]) > wanted) {
      ++row;
    }
    return static_cast<std::uint8_t>(row);
  }

 private:
  const float* squares_;
  float doubled_dots_[kCodebookRows];
};

// The seven stored signs of a run of eight. The format can only hold an even number of minus signs,
// so in an odd run the smallest weight gives way.
uint run_signs(const float* run) {
  uint signs = 0;
  int smallest = 0;
  for (int i = 0; i < 8; ++i) {
    signs |= run[i] < 0 ? 1u << i : 0u;
    smallest = std::abs(run[i]) < std::abs(run[smallest]) ? i : smallest;
  }
  return (signs ^ (__builtin_parity(signs) << smallest)) & 127;
}

// Writes the indices of 32 weights and returns their word.
uint encode_word(const Candidates& candidates, const float* weights, float block_scale,
                 std::uint8_t* indices) {
  float magnitudes[kWordCols];
  std::transform(weights, weights + kWordCols, magnitudes, [](float w) { return std::abs(w); });
  Distances quads[kWordQuads];
  for (int quad = 0; quad < kWordQuads; ++quad) {
    quads[quad].aim(candidates, magnitudes + quad * kQuad);
  }
  const auto scale_of = [&](uint code) {
    return block_scale * static_cast<float>(2 * code + 1) / 8;
  };

  uint best_code = 0;
  float best_error = INFINITY;
  for (uint code = 0; code < kSubScales; ++code) {
    float error = 0;
    for (const Distances& quad : quads) {
      error += quad.least(scale_of(code));
    }
    if (error < best_error) {
      best_error = error;
      best_code = code;
    }
  }
  for (int quad = 0; quad < kWordQuads; ++quad) {
    indices[quad] = quads[quad].nearest(scale_of(best_code));
  }
  uint word = best_code << 28;
  for (int run = 0; run < 4; ++run) {
    word |= run_signs(weights + 8 * run) << (7 * run);
  }
  return word;
}

}  // namespace

void rotate(const float* x, std::span<const float> factors, float* out) {
  const Index cols = std::ssize(factors);
  for (Index i = 0; i < cols; ++i) {
    out[i] = x[i] * factors[i];
  }
  for (Index start = 0, length = 0; start < cols; start += length) {
    length = lattice::tile_length(cols - start);
    for (Index span = 1; span < length; span *= 2) {
      for (Index group = start; group < start + length; group += 2 * span) {
        for (Index i = group; i < group + span; ++i) {
          const float low = out[i];
          const float high = out[i + span];
          out[i] = low + high;
          out[i + span] = low - high;
        }
      }
    }
  }
}

void encode_lattice_row(const float* rotated, Index cols, std::uint8_t* out) {
  const Candidates candidates;
  for (Index start = 0; start < cols; start += lattice::kBlockCols, out += lattice::kBlockBytes) {
    const float* block = rotated + start;
    const float squares = canonical_dot<kHeadPartials>(block, block, lattice::kBlockCols);
    const std::uint16_t half = float_to_half(sqrt(squares / lattice::kBlockCols) / 20 + 1e-12f);
    store(out + lattice::kScaleOffset, half);
    for (Index word = 0; word < lattice::kBlockCols / kWordCols; ++word) {
      store(out + lattice::kWordsOffset + 4 * word,
            encode_word(candidates, block + word * kWordCols, half_to_float(half),
                        out + word * kWordQuads));
    }
  }
}

}  // namespace colibri::cpu::COLIBRI_ISA
