#pragma once

#include "backend/context.hpp"
#include "backend/virtual_memory.hpp"

#include <map>
#include <set>

namespace ferry::detail {

/// Ranges that do not overlap: each one's size, by its address.
using range_map = std::map<std::byte*, std::size_t>;

/// The addresses of one swap pool, and the GPU memory behind them.
///
/// Its owner makes the device current, takes a lock, and waits for the work that uses a range
/// before that is unmapped.
class pool_memory {
 public:
  /// @throws error if the device has no virtual memory.
  pool_memory(backend& gpu, const context& home);
  pool_memory(const pool_memory&) = delete;
  pool_memory& operator=(const pool_memory&) = delete;
  ~pool_memory();

  [[nodiscard]] std::size_t page_bytes() const noexcept { return page_; }
  [[nodiscard]] const range_map& allocations() const noexcept { return allocations_; }
  [[nodiscard]] std::size_t allocated_bytes() const noexcept { return allocated_; }
  [[nodiscard]] std::size_t mapped_bytes() const noexcept { return mapped_; }

  /// Takes addresses, and maps nothing.
  [[nodiscard]] std::byte* take(std::size_t bytes, std::size_t alignment);
  /// Takes an allocation back, and unmaps the mappings that no other one lies in.
  void give_back(std::byte* data);

  /// The mappings that are yet to be made for a range, in order of address.
  [[nodiscard]] range_map missing(std::byte* data, std::size_t bytes) const;
  /// The same for every allocation. Neighbours share a mapping, since each costs about 45 us.
  [[nodiscard]] range_map all_missing() const;

  void map(std::byte* address, std::size_t bytes);
  /// Makes those of the `missing` mappings for which `other` has one of the same size, from its
  /// memory, and takes them off the list.
  void map_from(pool_memory& other, range_map& missing);
  void unmap_all();

 private:
  void add_missing(std::byte* data, std::size_t bytes, range_map& gaps) const;
  range_map::iterator unmap(range_map::iterator mapping);
  void add_free(std::byte* data, std::size_t bytes);
  void remove_free(range_map::iterator range);

  context home_;
  virtual_memory_backend& driver_;
  std::size_t page_;
  range_map reservations_;
  range_map mappings_;
  range_map allocations_;
  range_map free_;
  std::set<std::pair<std::size_t, std::byte*>> free_by_size_;
  std::size_t allocated_ = 0;
  std::size_t mapped_ = 0;
};

}  // namespace ferry::detail
