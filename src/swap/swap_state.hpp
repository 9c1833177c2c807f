#pragma once

#include "memory/fence.hpp"
#include "memory/swappable.hpp"
#include "swap/host_copy.hpp"
#include "swap/pool_memory.hpp"

#include <ferry/swap_pool.hpp>

#include <atomic>
#include <deque>
#include <mutex>

namespace ferry::detail {

/// What the copies of a `swap_pool`, its leases and its allocations share.
///
/// Whoever takes GPU memory for a pool, or a lease on an evictable one, first locks the
/// `device_pools` of its device. Only that thread ever locks two pools, so evictions cannot
/// deadlock.
class swap_state final : public swappable, public std::enable_shared_from_this<swap_state> {
 public:
  [[nodiscard]] static std::shared_ptr<swap_state> make(
      const swap_options& options, backend& gpu, host_copy::room_query host_room = host_bytes_left);

  /// For `make`, with the device current.
  swap_state(const swap_options& options, backend& gpu, host_copy::room_query host_room);
  ~swap_state() override;

  [[nodiscard]] const context& home() const noexcept override { return home_; }
  void note_use(const void* address) override;
  void trim() override;

  [[nodiscard]] void* allocate(std::size_t bytes, cudaStream_t stream) override;
  [[nodiscard]] void* allocate_aligned(std::size_t bytes, std::size_t alignment);
  /// Waits for `stream`, or if that is null for all work.
  void deallocate(void* data, std::size_t bytes, cudaStream_t stream) noexcept override;

  void swap_out();
  void swap_in();
  void prefetch();
  void begin_lease(cudaStream_t stream);
  /// A null stream stands for all work.
  void end_lease(cudaStream_t stream) noexcept;

  [[nodiscard]] bool is_swapped_out() const noexcept { return place_ != place::gpu; }
  [[nodiscard]] swap_stats stats();

 private:
  enum class place : unsigned char {
    gpu,
    host,
    /// Its upload has been queued, and nobody's work is ordered after that yet.
    arriving,
  };
  struct device_pools;
  class access;

  // These need an `access`.
  void start_arrival();
  void finish_uploads();
  void arrive_and_wait();
  /// Brings the host copy up to date, and refuses all use from then on. It unmaps nothing.
  void store(bool evicted);
  void wait_for_users(bool only_leases);
  /// Evicts other pools until the `missing` mappings fit. It may make some, and takes those off.
  void make_room(range_map& missing);
  void map(std::byte* address, std::size_t bytes);
  [[noreturn]] void refuse_gpu_memory(const char* verb, std::size_t bytes);

  backend& gpu_;
  const bool evictable_;
  const bool discards_;
  const context home_ = context::current(gpu_);
  const std::shared_ptr<device_pools> neighbours_;

  std::mutex mutex_;
  pool_memory memory_{gpu_, home_};
  host_copy copy_;
  std::atomic<place> place_ = place::gpu;
  std::vector<transfer> uploads_;
  /// The end of the uploads, until the host has waited for them.
  std::unique_ptr<owned_event> arrival_;

  std::atomic<int> leases_ = 0;
  std::deque<fence> lease_ends_;
  /// Whether there may be work on the pool that `lease_ends_` does not cover.
  std::atomic<bool> used_without_lease_ = false;
  std::uint64_t last_use_ = 0;
};

}  // namespace ferry::detail
