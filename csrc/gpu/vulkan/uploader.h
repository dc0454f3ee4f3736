// Host memory that a card's copy engine can read, and a stream of copies from it.
#pragma once

#include "core/uploader.h"
#include "gpu/vulkan/buffers.h"

namespace colibri::gpu::vulkan {

std::shared_ptr<Buffer> allocate_pinned(const std::shared_ptr<Context>& context, Index size);

std::unique_ptr<Uploader> make_uploader(std::shared_ptr<Buffers> buffers,
                                        std::shared_ptr<Stream> compute);

}  // namespace colibri::gpu::vulkan
