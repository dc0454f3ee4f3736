// Drawing a token from the likeliest part of a distribution, without sorting it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/formats.h"

namespace colibri {

// Tokens rank by logit, and among equal logits by lowest id. Each filter keeps some leading ranks.
struct TokenFilters {
  std::optional<Index> last_of_top_k;  // the id of the last token that top-k keeps
  double top_p;                        // a share of the weight that top-k keeps
  float min_p;                         // a share of the likeliest token's weight
};

bool all_finite(std::span<const float> logits);

// For a positive temperature, and logits that are finite but for those of forbidden tokens, which
// are minus infinity. The first-ranked token is always kept.
Index draw_token(std::span<const float> logits, double temperature, const TokenFilters& filters,
                 std::uint64_t seed);

}  // namespace colibri
