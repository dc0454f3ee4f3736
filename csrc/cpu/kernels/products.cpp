#include "cpu/kernels/products.h"

#include "core/lattice.h"
#include "cpu/kernels/codes.h"

namespace colibri::cpu::COLIBRI_ISA {
namespace {

// Weights in a task: few enough to share out evenly, enough to hide the cost of claiming it.
constexpr Index kTaskWeights = 64 << 10;

const ProductKernel& choose_kernel(const Product& product, const Workspace& workspace) {
  const MatrixLayout& layout = product.weights.layout;
  const auto either = [&](const ProductKernel& few, const ProductKernel& many) -> const auto& {
    const bool has_few = workspace.as_alone || std::ssize(product.inputs) <= few.most_inputs;
    return has_few && !workspace.steady ? few : many;
  };
  const bool in_groups = layout.cols % kScaleGroup == 0 && layout.group % kScaleGroup == 0;
  const bool fast = !workspace.exact && in_groups;
  if (fast && has_integer_kernels(layout.format)) {
    return either(kIntegerProduct, kTiledIntegerProduct);
  }
  if (fast && is_in_blocks(layout.format)) {
    return either(kBlockProduct, kTiledBlockProduct);
  }
  if (fast && has_float_kernels(layout.format)) {
    return either(kFloatProduct, kTiledFloatProduct);
  }
  return kCanonicalProduct;
}

struct Plan {
  const Product* product;
  const ProductKernel* kernel;
  Index input_offset;  // bytes into the prepared inputs
  Index input_stride;
  Index task_rows;
  Index inputs_end;  // bundles of inputs to prepare, in this plan and those before it
  Index tasks_end;   // likewise tasks
};

// As an expert's gate and up do, and all experts of a single token.
bool share_inputs(const Plan& earlier, const Plan& later) {
  return earlier.kernel == later.kernel &&
         earlier.product->weights.layout.format == later.product->weights.layout.format &&
         std::ranges::equal(earlier.product->inputs, later.product->inputs);
}

// `all_rows` counts the weight rows of every product that the threads share.
Index choose_task_rows(const Plan& plan, Index all_rows, Index threads) {
  if (plan.kernel->task_rows == 0) {
    const Index row_weights = plan.product->weights.layout.cols * std::ssize(plan.product->inputs);
    return round_up(ceil_div(kTaskWeights, row_weights), kTaskRowStep);
  }
  // Long tasks are few, so each thread should get the same number.
  const Index tasks = round_up(ceil_div(all_rows, plan.kernel->task_rows), threads);
  return round_up(ceil_div(all_rows, tasks), 2 * kTaskRowStep);
}

// Returns the bytes that the prepared inputs take.
Index make_plans(std::span<const Product> products, Workspace& workspace,
                 std::vector<Plan>& plans) {
  Index bytes = 0;
  Index inputs = 0;
  Index tasks = 0;
  Index all_rows = 0;
  for (const Product& product : products) {
    all_rows += product.weights.layout.rows;
  }
  for (const Product& product : products) {
    const MatrixLayout& layout = product.weights.layout;
    Plan plan{};
    plan.product = &product;
    plan.kernel = &choose_kernel(product, workspace);
    // An odd number of cache lines, so that the rows of a tile do not compete for the same sets.
    plan.input_stride = round_up(plan.kernel->input_bytes(layout.cols), 64) | 64;
    if (!plans.empty() && share_inputs(plans.back(), plan)) {
      plan.input_offset = plans.back().input_offset;
    } else {
      plan.input_offset = bytes;
      const Index bundles = ceil_div(std::ssize(product.inputs), plan.kernel->bundle);
      bytes += bundles * plan.kernel->bundle * plan.input_stride;
      inputs += bundles;
    }
    plan.task_rows = choose_task_rows(plan, all_rows, workspace.pool.size());
    tasks += ceil_div(layout.rows, plan.task_rows);
    plan.inputs_end = inputs;
    plan.tasks_end = tasks;
    plans.push_back(plan);

    ++workspace.kernel_uses[plan.kernel->name];
    if (is_rotated(layout.format) && !workspace.rotation_factors.contains(layout.cols)) {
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

void prepare_bundle(const Plan& plan, Index bundle, std::uint8_t* prepared, Workspace& workspace,
                    int thread) {
  const MatrixLayout& layout = plan.product->weights.layout;
  const Index first = bundle * plan.kernel->bundle;
  const std::span<float* const> inputs = plan.product->inputs.subspan(first);
  std::uint8_t* target = prepared + plan.input_offset + first * plan.input_stride;
  if (plan.kernel->prepare_bundle != nullptr) {
    const Index count = std::min<Index>(plan.kernel->bundle, std::ssize(inputs));
    plan.kernel->prepare_bundle(inputs.first(count), layout, target);
  } else if (is_rotated(layout.format)) {
    float* rotated = workspace.per_thread[thread].get<float>(layout.cols);
    rotate(inputs.front(), workspace.rotation_factors.at(layout.cols), rotated);
    plan.kernel->prepare(rotated, layout, target);
  } else {
    plan.kernel->prepare(inputs.front(), layout, target);
  }
}

}  // namespace

void multiply(std::span<const Product> products, Workspace& workspace) {
  std::vector<Plan> plans;
  plans.reserve(products.size());
  auto* prepared =
      workspace.prepared_inputs.get<std::uint8_t>(make_plans(products, workspace, plans));

  const Index bundle_size = products.front().weights.layout.cols * plans.front().kernel->bundle;
  workspace.for_rows(plans.back().inputs_end, bundle_size, [&](Index index, int thread) {
    const auto [plan, bundle] = locate(plans, &Plan::inputs_end, index);
    prepare_bundle(plan, bundle, prepared, workspace, thread);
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
