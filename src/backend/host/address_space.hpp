#pragma once

#include "backend/backend.hpp"
#include "system/pages.hpp"

#include <map>
#include <mutex>

namespace ferry::detail {

/// The memory that the simulated driver knows. A device address is unreadable: its bytes live
/// elsewhere, so a stray dereference crashes as it would beside a GPU.
class address_space {
 public:
  static constexpr std::size_t device_capacity = 16 * gib;

  void* allocate(memory_kind kind, int device, std::size_t bytes, bool ordered = false);
  void release(void* data);
  void register_host(void* data, std::size_t bytes, int device, bool read_only);
  void unregister_host(void* data);
  void forget_device(int device);
  /// As in CUDA, a block counts as cached from the call that queues its release until a trim.
  void move_to_cache(void* data);
  void trim_cache(int device, std::size_t kept);

  // As the calls of `virtual_memory_backend`.
  [[nodiscard]] std::byte* reserve(int device, std::size_t bytes);
  void unreserve(std::byte* address, std::size_t bytes);
  void map(std::byte* address, std::size_t bytes);
  void remap(std::byte* from, std::byte* to, std::size_t bytes);
  void unmap(std::byte* address, std::size_t bytes);

  /// An allocation that a graph makes is `hidden` from the driver's queries until the graph runs.
  void set_hidden(void* data, bool hidden);
  [[nodiscard]] bool is_hidden(const void* address) const;

  [[nodiscard]] pointer_info locate(const void* address) const;
  [[nodiscard]] std::size_t bytes_on(int device, bool ordered_only) const;
  [[nodiscard]] std::size_t cached_on(int device) const;

  /// Who touches the memory: DMA, or else a kernel of that device.
  static constexpr int dma = -1;

  /// Where the CPU finds the bytes of one side of a piece.
  ///
  /// @throws cuda_error for an access that CUDA would refuse or fault on.
  [[nodiscard]] std::byte* host_address(const piece& part, side which, int accessor) const;

 private:
  struct allocation {
    memory_kind kind = memory_kind::pinned;
    int device = 0;
    std::size_t bytes = 0;
    bool ordered = false;
    bool read_only = false;
    bool hidden = false;
    /// Empty for a registration.
    page_mapping addresses = {};
    /// Of device memory.
    page_mapping contents = {};
    /// Whether it is a reservation, which has memory only in its `mappings`.
    bool reserved = false;
    std::map<const std::byte*, std::size_t> mappings = {};

    [[nodiscard]] bool is_mapped(const std::byte* begin, const std::byte* end) const;
  };
  struct device_usage {
    std::size_t allocated = 0;
    /// The part of `allocated` that came from the pool.
    std::size_t ordered = 0;
    std::size_t cached = 0;
  };
  using table = std::map<const std::byte*, allocation>;

  /// The first allocation that meets [begin, end).
  [[nodiscard]] table::const_iterator meeting(const std::byte* begin, const std::byte* end) const;
  [[nodiscard]] allocation& reservation_around(const std::byte* address, std::size_t bytes);
  void add_mapping(std::byte* address, std::size_t bytes);
  void remove_mapping(std::byte* address, std::size_t bytes);
  void erase(void* data, bool registration);

  mutable std::mutex mutex_;
  table allocations_;
  mutable std::map<int, device_usage> usage_;
};

}  // namespace ferry::detail
