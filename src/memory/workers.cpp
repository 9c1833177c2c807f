#include "memory/workers.hpp"

#include <atomic>
#include <vector>

namespace ferry::detail {

worker_pool& workers_for(int device, dma_backend& gpu) {
  static auto* const known =
      new std::vector<std::atomic<worker_pool*>>(static_cast<std::size_t>(gpu.device_count()));
  std::atomic<worker_pool*>& pool = known->at(static_cast<std::size_t>(device));
  if (pool.load() == nullptr) {
    pool = &worker_pool::near(gpu.properties(device).pci_address);
  }
  return *pool.load();
}

}  // namespace ferry::detail
