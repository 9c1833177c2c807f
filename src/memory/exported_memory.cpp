#include "memory/exported_memory.hpp"

#include "memory/device_pool.hpp"
#include "memory/fence.hpp"

#include <memory>
#include <mutex>
#include <vector>

namespace ferry::detail {
namespace {

/// Releases wait behind other work, which must not hold up allocations.
struct pool_streams {
  owned_stream allocations;
  owned_stream releases;
};

const pool_streams& streams_of(const context& here) {
  static std::mutex mutex;
  static auto* const known = new std::vector<std::unique_ptr<pool_streams>>();
  const std::scoped_lock lock(mutex);
  for (const auto& each : *known) {
    if (each->allocations.home() == here) {
      return *each;
    }
  }
  return *known->emplace_back(std::make_unique<pool_streams>());
}

}  // namespace

exported_memory::exported_memory(memory_kind kind, std::size_t bytes) {
  if (kind != memory_kind::device || bytes == 0 ||
      !active_backend().properties(current_device().get()).has_pools) {
    unpooled_ = allocate(kind, bytes, {});
    data_ = unpooled_->data;
    return;
  }
  home_ = context::current();
  cudaStream_t stream = streams_of(home_).allocations.get();
  data_ = allocate_on_gpu(kind, bytes, stream);
  active_backend().synchronize(stream);
}

exported_memory::~exported_memory() {
  home_.clean_up([this](backend& gpu) {
    const pool_streams& streams = streams_of(home_);
    if (exposed_) {
      fence::after_all_work().hold_back(streams.releases.get());
    }
    gpu.release_ordered(data_, (exposed_ ? streams.releases : streams.allocations).get());
  });
}

}  // namespace ferry::detail
