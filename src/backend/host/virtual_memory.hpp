#pragma once

#include "backend/host/address_space.hpp"
#include "backend/host/faults.hpp"
#include "backend/virtual_memory.hpp"

#include <atomic>

namespace ferry::detail {

/// The simulated devices' virtual memory. Work that touches an unmapped address fails.
class host_virtual_memory final : public virtual_memory_backend {
 public:
  host_virtual_memory(address_space& memory, faults& failures, int (*current_device)())
      : memory_(memory), faults_(failures), current_device_(current_device) {}

  std::size_t page_bytes() override {
    faults_.check("page_bytes");
    return absent_ ? 0 : device_frame_bytes;
  }

  std::byte* reserve(std::size_t bytes) override {
    faults_.check("reserve");
    return memory_.reserve(current_device_(), bytes);
  }

  void unreserve(std::byte* address, std::size_t bytes) override {
    faults_.check("unreserve");
    memory_.unreserve(address, bytes);
  }

  void map(std::byte* address, std::size_t bytes) override {
    faults_.check("map");
    memory_.map(address, bytes);
  }

  void remap(std::byte* from, std::byte* to, std::size_t bytes) override {
    faults_.check("remap");
    memory_.remap(from, to, bytes);
  }

  void unmap(std::byte* address, std::size_t bytes) override {
    faults_.check("unmap");
    memory_.unmap(address, bytes);
  }

  /// For tests: acts as a GPU without virtual memory.
  void imitate_absence(bool absent) noexcept { absent_ = absent; }

 private:
  address_space& memory_;
  faults& faults_;
  int (*current_device_)();
  std::atomic<bool> absent_ = false;
};

}  // namespace ferry::detail
