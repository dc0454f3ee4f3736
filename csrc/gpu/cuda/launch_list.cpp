#include "gpu/cuda/launch_list.h"

#include <algorithm>

#include "gpu/cuda/context.h"
#include "gpu/hazards.h"

namespace colibri::gpu::cuda {
namespace {

// CUDA copies as many parameters as the function has, whatever it was given.
const Kernel& kernel_for(const Launch& launch, const std::vector<Kernel>& kernels) {
  const auto kernel = std::ranges::find_if(
      kernels, [&](const Kernel& candidate) { return launch.kernel == candidate.name; });
  require(kernel != kernels.end(), "cuda", "a kernel of the library, got ", launch.kernel);
  require(launch.arguments.size() >= kernel->argument_bytes, kernel->name, kernel->argument_bytes,
          " bytes of arguments, got ", launch.arguments.size());
  require(launch.bindings.size() >= kernel->written.size(), kernel->name, kernel->written.size(),
          " bindings, got ", launch.bindings.size());
  return *kernel;
}

void add_edge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to,
              [[maybe_unused]] bool overlap) {
#if CUDART_VERSION >= 13000
  cudaGraphEdgeData edge{};
  if (overlap) {
    edge.type = cudaGraphDependencyTypeProgrammatic;
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
  }
  check_allocation(cudaGraphAddDependencies(graph, &from, &to, &edge, 1), "a graph's edge");
#else
  check_allocation(cudaGraphAddDependencies(graph, &from, &to, 1), "a graph's edge");
#endif
}

}  // namespace

LaunchList::LaunchList(std::vector<Launch> launches, const std::vector<Kernel>& kernels) {
  Hazards hazards;
  for (Launch& launch : launches) {
    const Kernel& kernel = kernel_for(launch, kernels);
    const bool independent = hazards.admit(launch, kernel.written);
    overlap_ &= kernel.can_overlap;
    std::vector<std::uint8_t*> addresses;
    for (const Binding& binding : launch.bindings) {
      addresses.push_back(device_pointer(*binding.buffer, binding.offset, 0));
    }
    calls_.push_back({std::move(launch), kernel.function, independent, std::move(addresses)});
  }
}

std::vector<void*> LaunchList::Call::parameters() {
  std::vector<void*> sources{&independent, launch.arguments.data()};
  for (std::uint8_t*& address : addresses) {
    sources.push_back(&address);
  }
  return sources;
}

void LaunchList::enqueue(cudaStream_t stream) {
  for (Call& call : calls_) {
    const cudaError_t status =
        cudaLaunchKernel(call.function, dim3(call.launch.groups), dim3(call.launch.threads),
                         call.parameters().data(), 0, stream);
    check(status, ("launch " + call.launch.kernel).c_str());
  }
}

// Built node by node: a stream capture would be spoilt by another thread that frees a buffer.
ExecutableGraph LaunchList::make_graph() {
  cudaGraph_t graph = nullptr;
  check_allocation(cudaGraphCreate(&graph, 0), "a graph");
  const Graph owner(graph);
  cudaGraphNode_t previous = nullptr;
  for (Call& call : calls_) {
    std::vector<void*> parameters = call.parameters();
    cudaKernelNodeParams description{};
    description.func = call.function;
    description.gridDim = dim3(call.launch.groups);
    description.blockDim = dim3(call.launch.threads);
    description.kernelParams = parameters.data();
    cudaGraphNode_t node = nullptr;
    check_allocation(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &description),
                     "a graph's node");
    if (previous != nullptr) {
      add_edge(graph, previous, node, overlap_);
    }
    previous = node;
  }
  cudaGraphExec_t executable = nullptr;
  check_allocation(cudaGraphInstantiateWithFlags(&executable, graph, 0), "an executable graph");
  return ExecutableGraph(executable);
}

}  // namespace colibri::gpu::cuda
