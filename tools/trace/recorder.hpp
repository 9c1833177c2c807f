#pragma once

#include "driver/copy_call.hpp"
#include "trace/site_finder.hpp"

#include <map>
#include <mutex>
#include <optional>
#include <vector>

namespace ferry::tools {

/// Adds up a process's calls as they come. Any thread may call it.
class recorder {
 public:
  struct interval {
    std::uint64_t begin, end;
  };
  struct block {
    std::size_t bytes;
    std::uint16_t group;
    bool unused;
  };

  explicit recorder(recording& into) : into_(into), sites_(into) {}

  // Called before a driver call, these return the group that will count it, unless the table is
  // full.
  [[nodiscard]] std::optional<std::uint16_t> before_copy(const copy_call& call,
                                                         std::uint32_t correlation);
  [[nodiscard]] std::optional<std::uint16_t> before_allocation(recording::call kind,
                                                               std::size_t bytes);

  void copied(std::uint16_t group, std::size_t bytes, interval time);
  void allocated(std::uint16_t group, const std::byte* data, std::size_t bytes, interval time);

  /// Forgets the block before it is freed, since another thread may be given the same address
  /// before this call returns.
  [[nodiscard]] std::optional<block> before_release(const std::byte* data);
  void released(const block& gone, interval time);
  void not_released(const std::byte* data, const block& kept);

  /// The pinned block around `address` is in use.
  void used(const std::byte* address);

  void ran_on_gpu(std::uint32_t correlation, const recording::event& copy);

 private:
  struct recent_copy {
    std::uint32_t correlation = 0;
    std::uint16_t group = 0;
  };

  [[nodiscard]] std::optional<std::uint16_t> group_of(const recording::group_key& key);
  void count(std::uint16_t group, std::size_t bytes, interval time);
  void add_event(const recording::event& happened);

  std::mutex mutex_;
  recording& into_;
  site_finder sites_;
  std::map<recording::group_key, std::uint16_t> groups_;
  /// The allocations that have not been freed, by address.
  std::map<const std::byte*, block> blocks_;
  /// The group of each recent copy, by CUPTI's correlation id, until the GPU's record of it
  /// arrives.
  std::vector<recent_copy> recent_{std::size_t{1} << 18U};
};

}  // namespace ferry::tools
