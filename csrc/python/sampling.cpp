#include "core/sampling.h"

#include "python/bindings.h"

namespace colibri::python {

void bind_sampling(nb::module_& module) {
  using Row = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  const auto draw = [](const Row& logits, double temperature, std::optional<Index> last_of_top_k,
                       double top_p, float min_p, std::uint64_t seed) {
    return draw_token({logits.data(), logits.size()}, temperature, {last_of_top_k, top_p, min_p},
                      seed);
  };
  using Rows = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
  const auto finite = [](const Rows& logits) { return all_finite({logits.data(), logits.size()}); };
  module.def("all_finite", finite, "logits"_a);
  module.def("draw_token", draw, "logits"_a, "temperature"_a, "last_of_top_k"_a.none(), "top_p"_a,
             "min_p"_a, "seed"_a, WithoutGil());
}

}  // namespace colibri::python
