#include "backend/backend.hpp"
#include "bench/probe_runner.hpp"
#include "bench/suites.hpp"
#include "bench/table.hpp"
#include "machine/machine.hpp"
#include "system/byte_size.hpp"

#include <ferry/texture.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <optional>

namespace ferry::tools {
namespace {

using detail::format_byte_size;
using detail::kib;
using detail::mib;
using probes::access_path;
using std::uint32_t;

class hierarchy {
 public:
  explicit hierarchy(bench_run& run) : run_(run), probe_(run.repeat(9, 1)) { probe_.warm_up(); }

  void inside_the_multiprocessor() {
    add("registers", "operands", probe_.reread(access_path::registers, {}, {0, 0, 0}),
        probe_.chase_on_chip(access_path::registers, 0));
    constexpr uint32_t mask = probes::small_table_bytes / 2 - 1;
    for (uint32_t ways = 1; ways <= 32; ways *= 2) {
      add("shared", ways == 1 ? "no conflict" : fmt::format("{}-way conflict", ways),
          probe_.reread(access_path::shared, {}, {4 * ways, 128, mask}),
          probe_.chase_on_chip(access_path::shared, 4 * ways));
    }
    for (const uint32_t stride : {0U, 4U}) {
      add("constant", stride == 0 ? "uniform" : "divergent",
          probe_.reread(access_path::constant, {},
                        {stride, 128, probes::constant_table_bytes / 2 - 1}),
          probe_.chase_on_chip(access_path::constant, stride));
    }
    const texture<uint4, 1> fetched(
        view<uint4, 1>(reinterpret_cast<uint4*>(table_.data()), {probes::small_table_bytes / 16}));
    add("texture", "cached",
        probe_.reread(access_path::texture, {nullptr, fetched.get()}, {16, 512, mask}),
        probe_.chase_on_chip(access_path::texture, 0));
    add("L1", "hit", probe_.reread(access_path::cached, {table_.data()}, {16, 512, mask}),
        probe_.chase_lines(access_path::cached, chain_.data(), 8 * kib));
  }

  void device_memory() {
    // Large GPUs keep a copy of a line in each half of L2.
    const auto half = static_cast<uint32_t>(std::bit_floor(card_.l2_bytes / 3) / 2);
    add("L2", "hit",
        probe_.reread(access_path::uncached, {table_.data()},
                      {16, half / 4 + 512, half - 1, half / probes::reads_per_round}),
        probe_.chase_lines(access_path::uncached, chain_.data(), half));
    const auto once = [&](access_path way, uint32_t stride, uint32_t shift = 0) {
      return probe_.read_once(way, table_.data(), table_.size(), stride, shift);
    };
    coalesced_ = add("global", "coalesced", once(access_path::uncached, 16),
                     probe_.chase_lines(access_path::uncached, chain_.data(), chain_.size()));
    add("global", "4 B, aligned", once(access_path::words, 4));
    add("global", "4 B, misaligned", once(access_path::words, 4, 4));
    for (const uint32_t stride : {8U, 32U, 128U}) {
      add("global", fmt::format("4 B, strided by {} B", stride), once(access_path::words, stride));
    }
    add("global", "4 B, random", once(access_path::scattered, 32));
  }

  void mapped_memory() {
    if (!card_.maps_host_memory) {
      run_.skip("mapped", "this GPU cannot address host memory");
      return;
    }
    pinned_array<std::byte> host(256 * mib, pin_flags::mapped);
    probes::fill_table(host.device_data(), host.size());
    const bandwidth_samples reads =
        probe_.read_once(access_path::uncached, host.device_data(), host.size(), 16);
    add("mapped", "host memory", reads,
        probe_.chase_lines(access_path::uncached, host.device_data(), 16 * mib));
  }

  void print_levels() {
    print_table(
        "Reading each level of the hierarchy (medians, in the bytes that threads asked for)",
        levels_, 2);
    if (const double rated = probe_runner::rated_memory_rate(); rated > 0) {
      run_.note("global", "rated", "rated GB/s", rated);
      fmt::print("  Coalesced reads reach {:.2f} of the memory's rated {:.0f} GB/s.\n\n",
                 coalesced_ / rated, rated);
    }
  }

  void growing_chase() {
    text_table rows{{"working set", "cycles", "ns"}};
    for (std::size_t bytes = 16 * kib; bytes <= chain_.size(); bytes += std::bit_floor(bytes) / 2) {
      rows.push_back({format_byte_size(bytes)});
      add_latency("chase", "random", bytes,
                  probe_.chase_lines(access_path::cached, chain_.data(), bytes), rows.back());
    }
    print_table("A pointer chase over growing working sets (medians)", rows);
    std::vector<std::string> steps;
    std::ranges::transform(latency_steps(run_.rows()), std::back_inserter(steps), format_byte_size);
    fmt::print("  Latency climbs after: {}. The GPU reports {} of L2.\n\n", fmt::join(steps, ", "),
               format_byte_size(card_.l2_bytes));
  }

 private:
  /// Records a probe's samples and returns its rate. The rows carry no size, because the number of
  /// bytes that a probe reads depends on the GPU.
  double add(const std::string& name, const std::string& variant, const bandwidth_samples& reads,
             const std::optional<latency_samples>& waits = {}) {
    const auto bytes = static_cast<double>(reads.bytes);
    const result rate =
        run_.record(name, {variant, "device", 0, figure_scale::bandwidth(reads.bytes)},
                    reads.seconds, reads.verified);
    const result per_clock = run_.record(
        name, {variant, "device", 0, {"B/clock/SM", bytes / card_.multiprocessors, true}},
        reads.cycles, reads.verified);
    levels_.push_back({name, variant, format_result(rate), format_result(per_clock)});
    if (waits) {
      add_latency(name, variant, 0, *waits, levels_.back());
    }
    return rate.figure();
  }

  void add_latency(const std::string& name, const std::string& variant, std::size_t bytes,
                   const latency_samples& waits, std::vector<std::string>& cells) {
    for (const auto& [unit, samples] :
         {std::pair("cycles", &waits.cycles), std::pair("ns", &waits.nanoseconds)}) {
      cells.push_back(format_result(
          run_.record(name, {variant, "device", bytes, {unit}}, *samples, waits.verified)));
    }
  }

  bench_run& run_;
  const detail::device_properties& card_ =
      detail::active_backend().properties(run_.options().device);
  probe_runner probe_;
  device_array<std::byte> chain_{std::bit_ceil(4 * card_.l2_bytes)};
  device_array<std::byte> table_ = probe_runner::large_table();
  text_table levels_{{"", "", "GB/s", "B/clock/SM", "latency, cycles", "ns"}};
  double coalesced_ = 0;
};

}  // namespace

void measure_hierarchy(bench_run& run) {
  if (on_host_backend()) {
    for (const char* name :
         {"registers", "shared", "constant", "texture", "L1", "L2", "global", "mapped", "chase"}) {
      run.skip(name, "needs a GPU");
    }
    return;
  }
  hierarchy all(run);
  all.inside_the_multiprocessor();
  all.device_memory();
  all.mapped_memory();
  all.print_levels();
  all.growing_chase();
}

}  // namespace ferry::tools
