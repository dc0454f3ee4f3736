// Host memory that the card's copy engine can read, and a stream of copies from it.
#pragma once

#include "core/uploader.h"
#include "gpu/cuda/context.h"

namespace colibri::gpu::cuda {

std::shared_ptr<Buffer> allocate_pinned(std::shared_ptr<Context> context, Index size);

std::unique_ptr<Uploader> make_uploader(std::shared_ptr<Context> context);

}  // namespace colibri::gpu::cuda
