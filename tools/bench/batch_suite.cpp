#include "bench/baseline.hpp"
#include "bench/copy_cases.hpp"
#include "bench/suites.hpp"
#include "bench/table.hpp"
#include "system/byte_size.hpp"

#include <ferry/batch.hpp>
#include <ferry/indexed.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

namespace ferry::tools {
namespace {

using detail::kib;

/// A copy of `count` blocks, which are picked at random from twice as many on each side.
class scattered_blocks {
 public:
  scattered_blocks(std::size_t count, std::size_t block_bytes)
      : block_bytes_(block_bytes), from_(pick(count, 1)), to_(pick(count, 2)) {}

  [[nodiscard]] std::size_t bytes() const { return from_.size() * block_bytes_; }

  // The lists of both batch calls are built outside the timing.
  [[nodiscard]] bench_case by_cuda(endpoints ends, const stream& queue) {
    bench_case made = copy_case(
        "cudaMemcpyBatchAsync", ends, pattern(),
        [this, &queue](std::byte*, std::byte*) { cuda_batch_.run(queue); }, cache_state::cold,
        [this](std::byte* src, std::byte* dst) {
          cuda_batch_ = {};
          for_each_block([&](std::size_t from, std::size_t to) {
            cuda_batch_.sources.push_back(src + from);
            cuda_batch_.destinations.push_back(dst + to);
            cuda_batch_.sizes.push_back(block_bytes_);
          });
        });
    made.skipped = baseline::batch::skipped();
    return made;
  }

  [[nodiscard]] bench_case by_batch(endpoints ends) {
    return copy_case(
        "ferry", ends, pattern(), [this](std::byte*, std::byte*) { copy(ferry_batch_); },
        cache_state::cold,
        [this](const std::byte* src, std::byte* dst) {
          ferry_batch_ = {};
          for_each_block([&](std::size_t from, std::size_t to) {
            ferry_batch_.add_bytes(src + from, dst + to, block_bytes_);
          });
        });
  }

  [[nodiscard]] bench_case by_index(endpoints ends) const {
    return copy_case("ferry", ends, pattern(), [this](std::byte* src, std::byte* dst) {
      const dims<2> extents(2 * from_.size(), block_bytes_);
      copy(indexed(view<std::byte, 2>(src, extents), from_),
           indexed(view<std::byte, 2>(dst, extents), to_));
    });
  }

 private:
  static std::vector<std::size_t> pick(std::size_t count, unsigned seed) {
    std::vector<std::size_t> blocks(2 * count);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::shuffle(blocks, std::mt19937(seed));
    blocks.resize(count);
    return blocks;
  }

  template <class Visit>
  void for_each_block(Visit&& visit) const {
    for (std::size_t index = 0; index < from_.size(); ++index) {
      visit(from_[index] * block_bytes_, to_[index] * block_bytes_);
    }
  }

  [[nodiscard]] copy_pattern pattern() const {
    return {2 * bytes(), 2 * bytes(), [this](const std::byte* src, const std::byte* dst) {
              bool same = true;
              for_each_block([&](std::size_t from, std::size_t to) {
                same = same && std::memcmp(src + from, dst + to, block_bytes_) == 0;
              });
              return same;
            }};
  }

  std::size_t block_bytes_;
  std::vector<std::size_t> from_;
  std::vector<std::size_t> to_;
  baseline::batch cuda_batch_;
  batch ferry_batch_;
};

}  // namespace

void measure_batch(bench_run& run) {
  constexpr std::size_t largest_block = 32 * kib;
  const std::size_t count =
      detail::divide_up(run.size(10'000 * largest_block, 1'000 * largest_block), largest_block);
  arena_pair pageable(memory_kind::pageable, 2 * count * largest_block);
  arena_pair pinned(memory_kind::pinned, 2 * count * largest_block);
  arena_pair device(memory_kind::device, 2 * count * largest_block);
  const stream queue;
  comparison table;
  for (const auto& [host, memory, block_bytes] :
       {std::tuple(&pageable, "pageable", 4 * kib), std::tuple(&pinned, "pinned", 8 * kib),
        std::tuple(&pinned, "pinned", largest_block)}) {
    scattered_blocks blocks(count, block_bytes);
    for (const bool by_index : {false, true}) {
      for (const bool up : {true, false}) {
        const endpoints ends = endpoints_for(up, *host, device);
        const std::array cases{
            blocks.by_cuda(ends, queue),
            cuda_copy_case("dense pinned", endpoints_for(up, pinned, device), blocks.bytes()),
            by_index ? blocks.by_index(ends) : blocks.by_batch(ends)};
        const std::string variant =
            fmt::format("{} {} {}", memory, detail::format_byte_size(block_bytes),
                        by_index ? "by index" : "batch");
        table.add(fmt::format("{} {}", variant, direction_name(up)),
                  run.measure({variant, direction_name(up), blocks.bytes()}, cases,
                              run.repeat(host == &pageable && !up ? 5 : 10, 3)));
      }
    }
  }
  table.print(fmt::format("{} scattered pieces in one call", count));
}

}  // namespace ferry::tools
