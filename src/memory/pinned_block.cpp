#include "memory/pinned_block.hpp"

#include "memory/workers.hpp"
#include "system/process.hpp"
#include "system/progress_hook.hpp"

#include <algorithm>
#include <utility>

namespace ferry::detail {
namespace {

/// The driver would fault the pages in one by one, on one thread.
void touch_in_parallel(const page_mapping& pages, worker_pool& workers) {
  const progress_hook::suspended under_lock;
  workers.for_each(divide_up(pages.size(), huge_page_bytes), workers.threads(),
                   [&](std::size_t task) {
                     const std::size_t first = task * huge_page_bytes;
                     const std::size_t end = std::min(pages.size(), first + huge_page_bytes);
                     for (std::size_t at = first; at < end; at += page_bytes()) {
                       pages.data()[at] = std::byte{0};
                     }
                   });
}

}  // namespace

pinned_block::pinned_block(pinned_reservation share, pin_flags flags, dma_backend& gpu)
    : share_(std::move(share)), flags_(flags), home_(context::current(gpu)) {
  if (has(flags, pin_flags::write_combined) ||
      !gpu.properties(home_.device()).registers_host_memory) {
    data_ = static_cast<std::byte*>(gpu.allocate(memory_kind::pinned, size(), flags));
    return;
  }
  // Registering huge pages is about ten times as fast as cudaHostAlloc.
  worker_pool& workers = workers_for(home_.device(), gpu);
  pages_ = page_mapping(size(), has(flags, shared_with_children) ? on_fork::share : on_fork::drop);
  prefer_memory_near(workers.cpus(), pages_.data(), pages_.size());
  touch_in_parallel(pages_, workers);
  gpu.register_host(pages_.data(), pages_.size(), flags);
  data_ = pages_.data();
}

pinned_block::~pinned_block() {
  const bool unpinned = home_.release_if_alive([this] {
    dma_backend& gpu = home_.gpu();
    if (pages_.data() != nullptr) {
      gpu.unregister_host(data_);
    } else {
      gpu.release(memory_kind::pinned, data_);
    }
  });
  // If the address were reused while the driver still knew it, DMA would go to the old pages.
  if (!unpinned || cuda_unavailable()) {
    pages_.abandon();
  }
}

}  // namespace ferry::detail
