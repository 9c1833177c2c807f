#include "bench/baseline.hpp"
#include "bench/copy_cases.hpp"
#include "bench/suites.hpp"
#include "bench/table.hpp"
#include "system/byte_size.hpp"

#include <ferry/copy.hpp>
#include <ferry/pool.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <thread>

namespace ferry::tools {
namespace {

using namespace std::chrono_literals;
using detail::format_byte_size;
using detail::gib;
using detail::kib;
using detail::mib;

class sweep {
 public:
  sweep(bench_run& run, std::size_t largest)
      : run_(run),
        largest_(largest),
        pageable_(memory_kind::pageable, largest),
        pinned_(memory_kind::pinned, largest),
        device_(memory_kind::device, largest) {}

  void busy(bool up, cache_state cache) {
    const char* variant = cache == cache_state::cold ? "cold" : "hot";
    // Hot copies stop at 256 MiB, since no cache holds more.
    const std::size_t largest =
        cache == cache_state::cold ? largest_ : std::min(largest_, 256 * mib);
    text_table rows;
    for (const std::size_t bytes :
         sizes_up_to(largest, {4 * kib, 16 * kib, 64 * kib, 256 * kib, 512 * kib, mib, 2 * mib,
                               4 * mib, 16 * mib, 128 * mib})) {
      const std::array cases{
          cuda_copy_case("pageable", endpoints_for(up, pageable_, device_), bytes, cache),
          ferry_copy_case("ferry", endpoints_for(up, pageable_, device_), bytes, cache),
          cuda_copy_case("pinned", endpoints_for(up, pinned_, device_), bytes, cache)};
      const int repeat =
          run_.repeat(static_cast<int>(std::clamp<std::size_t>(2 * gib / bytes, 5, 200)), 5);
      add_row(rows, run_.measure({variant, direction_name(up), bytes}, cases, repeat));
    }
    print_table(fmt::format("Cache-{}, {} (medians)", variant, direction_name(up)), rows);
  }

  void after_idleness(bool up) {
    text_table rows;
    for (const std::size_t bytes :
         sizes_up_to(std::min(largest_, 2 * mib), {4 * kib, 256 * kib, mib})) {
      std::array cases{
          cuda_copy_case("pageable", endpoints_for(up, pageable_, device_), bytes,
                         cache_state::hot),
          ferry_copy_case("ferry", endpoints_for(up, pageable_, device_), bytes, cache_state::hot)};
      for (bench_case& each : cases) {
        each.prepare = [prepare = std::move(each.prepare)](bool checked) {
          prepare(checked);
          std::this_thread::sleep_for(100ms);
        };
      }
      add_row(rows, run_.measure({"idle", direction_name(up), bytes}, cases, run_.repeat(10, 2)));
    }
    print_table(fmt::format("After 100 ms of idleness, {} (medians)", direction_name(up)), rows);
  }

  void into_untouched_pages() {
    const std::size_t bytes = largest_;
    const std::array cases{new_memory_case("pageable", device_.source, bytes,
                                           [bytes](const std::byte* src, std::byte* dst) {
                                             baseline::memcpy(src, dst, bytes, false);
                                           }),
                           new_memory_case("ferry", device_.source, bytes,
                                           [bytes](const std::byte* src, std::byte* dst) {
                                             copy_bytes(src, dst, bytes);
                                           })};
    text_table rows;
    add_row(rows, run_.measure({"untouched", "down", bytes}, cases, run_.repeat(3, 2)));
    print_table("Into newly allocated memory, down (medians)", rows);
  }

  void footprint() {
    const auto pinned_bytes = static_cast<double>(stats().pinned_staging);
    std::this_thread::sleep_for(10ms);
    constexpr std::chrono::duration<double> watched = 500ms;
    const std::clock_t before = std::clock();
    std::this_thread::sleep_for(watched);
    const double idle_percent =
        100.0 * static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / watched.count();
    run_.note("ferry", "pinned memory", "MiB", pinned_bytes / mib);
    run_.note("ferry", "idle CPU", "%", idle_percent);
    print_table("What ferry holds afterwards",
                {{"pinned memory", fmt::format("{:g} MiB", pinned_bytes / mib)},
                 {"CPU use of the idle process", fmt::format("{:.2f}%", idle_percent)}});
  }

 private:
  /// `results` holds `cudaMemcpy` from pageable memory, ferry, and optionally pinned memory.
  static void add_row(text_table& rows, const std::vector<result>& results) {
    const bool with_pinned = results.size() > 2;
    if (rows.empty()) {
      rows.push_back({"", "pageable us", "ferry us", "pageable GB/s", "ferry GB/s", "x pageable"});
      if (with_pinned) {
        rows.back().insert(rows.back().end(), {"pinned GB/s", "x pinned"});
      }
    }
    const result& plain = results[0];
    const result& ours = results[1];
    const auto times = [&](const result& other) {
      return fmt::format("{:.2f}", other.median_sample() / ours.median_sample());
    };
    rows.push_back({format_byte_size(ours.work.bytes), format_figure(plain.median_sample() * 1e6),
                    format_figure(ours.median_sample() * 1e6), format_result(plain),
                    format_result(ours), times(plain)});
    if (with_pinned) {
      rows.back().insert(rows.back().end(), {format_result(results[2]), times(results[2])});
    }
  }

  bench_run& run_;
  std::size_t largest_;
  arena_pair pageable_;
  arena_pair pinned_;
  arena_pair device_;
};

}  // namespace

void measure_sweep(bench_run& run) {
  sweep all(run, run.size(gib, 64 * mib));
  for (const bool up : {true, false}) {
    all.busy(up, cache_state::cold);
    all.busy(up, cache_state::hot);
    all.after_idleness(up);
  }
  all.into_untouched_pages();
  all.footprint();
}

}  // namespace ferry::tools
