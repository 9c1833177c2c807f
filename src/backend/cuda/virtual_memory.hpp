#pragma once

#include "backend/cuda/driver.hpp"
#include "backend/virtual_memory.hpp"

namespace ferry::detail {

class cuda_virtual_memory final : public virtual_memory_backend {
 public:
  explicit cuda_virtual_memory(const driver_table& driver) : driver_(driver) {}

  std::size_t page_bytes() override;
  std::byte* reserve(std::size_t bytes) override;
  void unreserve(std::byte* address, std::size_t bytes) override;
  void map(std::byte* address, std::size_t bytes) override;
  void remap(std::byte* from, std::byte* to, std::size_t bytes) override;
  void unmap(std::byte* address, std::size_t bytes) override;

 private:
  /// Describes ordinary memory of the current device, and makes sure that the thread has a context.
  [[nodiscard]] CUmemAllocationProp enter_device() const;

  /// Gives up `handle`, whether or not it succeeds.
  void map_handle(CUmemGenericAllocationHandle handle, std::byte* address, std::size_t bytes,
                  CUmemLocation device) const;

  const driver_table& driver_;
};

}  // namespace ferry::detail
