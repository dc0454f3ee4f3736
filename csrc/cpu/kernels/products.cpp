#include "cpu/kernels/products.h"

#include "core/lattice.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

// With more inputs than this, it pays to rearrange the weights for a register tile.
constexpr Index kFewInputs = 3;
// Weights in a task: few enough to share out evenly, enough to hide the cost of claiming it.
constexpr Index kTaskWeights = 64 << 10;

const ProductKernel& choose_kernel(const Product& product, bool exact) {
  const MatrixLayout& layout = product.weights.layout;
  const bool few = std::ssize(product.inputs) <= kFewInputs;
  if (exact || layout.cols % kScaleGroup != 0 || layout.group % kScaleGroup != 0 ||
      layout.format == Format::kLattice) {
    return kCanonicalProduct;
  }
  if (is_float(layout.format)) {
    return few ? kFloatProduct : kCanonicalProduct;
  }
  return few ? kIntegerProduct : kTiledIntegerProduct;
}

struct Plan {
  const Product* product;
  const ProductKernel* kernel;
  Index input_offset;  // bytes into the prepared inputs
  Index input_stride;
  Index task_rows;
  Index inputs_end;  // inputs to prepare, in this plan and those before it
  Index tasks_end;   // likewise tasks
};

// As an expert's gate and up do, and all experts of a single token.
bool share_inputs(const Plan& earlier, const Plan& later) {
  return earlier.kernel == later.kernel &&
         earlier.product->weights.layout.format == later.product->weights.layout.format &&
         std::ranges::equal(earlier.product->inputs, later.product->inputs);
}

// Returns the bytes that the prepared inputs take.
Index make_plans(std::span<const Product> products, Workspace& workspace,
                 std::vector<Plan>& plans) {
  Index bytes = 0;
  Index inputs = 0;
  Index tasks = 0;
  for (const Product& product : products) {
    const MatrixLayout& layout = product.weights.layout;
    Plan plan{};
    plan.product = &product;
    plan.kernel = &choose_kernel(product, workspace.exact);
    // An odd number of cache lines, so that the rows of a tile do not compete for the same sets.
    plan.input_stride = round_up(plan.kernel->input_bytes(layout.cols), 64) | 64;
    if (!plans.empty() && share_inputs(plans.back(), plan)) {
      plan.input_offset = plans.back().input_offset;
    } else {
      plan.input_offset = bytes;
      bytes += std::ssize(product.inputs) * plan.input_stride;
      inputs += std::ssize(product.inputs);
    }
    const Index row_weights = layout.cols * std::ssize(product.inputs);
    plan.task_rows = round_up(ceil_div(kTaskWeights, row_weights), kTaskRowStep);
    tasks += ceil_div(layout.rows, plan.task_rows);
    plan.inputs_end = inputs;
    plan.tasks_end = tasks;
    plans.push_back(plan);

    ++workspace.kernel_uses[plan.kernel->name];
    if (layout.format == Format::kLattice && !workspace.rotation_factors.contains(layout.cols)) {
      workspace.rotation_factors[layout.cols] = lattice::rotation_factors(layout.cols);
    }
  }
  return bytes;
}

// The plan that has item `index` of a running count, and the item's number within that plan.
std::pair<const Plan&, Index> locate(const std::vector<Plan>& plans, Index Plan::* end,
                                     Index index) {
  const auto plan = std::partition_point(plans.begin(), plans.end(),
                                         [&](const Plan& other) { return other.*end <= index; });
  return {*plan, plan == plans.begin() ? index : index - plan[-1].*end};
}

}  // namespace

void multiply(std::span<const Product> products, Workspace& workspace) {
  std::vector<Plan> plans;
  plans.reserve(products.size());
  auto* prepared =
      workspace.prepared_inputs.get<std::uint8_t>(make_plans(products, workspace, plans));

  const Index cols = products.front().weights.layout.cols;
  workspace.for_rows(plans.back().inputs_end, cols, [&](Index index, int thread) {
    const auto [plan, row] = locate(plans, &Plan::inputs_end, index);
    const MatrixLayout& layout = plan.product->weights.layout;
    const float* x = plan.product->inputs[row];
    if (layout.format == Format::kLattice) {
      float* rotated = workspace.per_thread[thread].get<float>(layout.cols);
      rotate(x, workspace.rotation_factors.at(layout.cols), rotated);
      x = rotated;
    }
    plan.kernel->prepare(x, layout, prepared + plan.input_offset + row * plan.input_stride);
  });

  workspace.pool.for_each(plans.back().tasks_end, [&](Index index, int thread) {
    const auto [plan, task] = locate(plans, &Plan::tasks_end, index);
    const MatrixView& weights = plan.product->weights;
    const Index first = task * plan.task_rows;
    plan.kernel->multiply({weights, first, std::min(first + plan.task_rows, weights.layout.rows),
                           prepared + plan.input_offset, plan.input_stride, plan.product->outputs,
                           workspace.per_thread[thread]});
  });
}

void run(const Matmul& op, Workspace& workspace) {
  const Index rows = op.x.rows / op.heads;
  std::vector<float*> inputs(op.x.rows);
  std::vector<float*> outputs(op.x.rows);
  std::vector<Product> products;
  for (Index head = 0; head < op.heads; ++head) {
    for (Index row = 0; row < rows; ++row) {
      inputs[head * rows + row] = op.x.row(row * op.heads + head);
      outputs[head * rows + row] = op.out.row(row * op.heads + head);
    }
    const MatrixLayout layout = op.weights.layout.row_range(head * op.out.cols, op.out.cols);
    products.push_back({{op.weights.buffer->host(), layout},
                        std::span(inputs).subspan(head * rows, rows),
                        std::span(outputs).subspan(head * rows, rows)});
  }
  multiply(products, workspace);
}

}  // namespace colibri::cpu::COLIBRI_ISA
