#include "bench/probe_runner.hpp"

#include "backend/backend.hpp"
#include "bench/baseline.hpp"
#include "bench/stopwatch.hpp"
#include "system/byte_size.hpp"

#include <ferry/error.hpp>
#include <ferry/texture.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

namespace ferry::tools {
namespace {

using probes::access_path;
using probes::reads_per_round;
using std::uint32_t;

constexpr uint32_t operations_per_round = reads_per_round * probes::operations_per_read;

int attribute(cudaDeviceAttr which) {
  int value = 0;
  return cudaDeviceGetAttribute(&value, which, current_device().get()) == cudaSuccess ? value : 0;
}

uint32_t bytes_per_read(access_path way) {
  if (way == access_path::registers) {
    return probes::operations_per_read * 3 * sizeof(float);
  }
  return way == access_path::texture || way == access_path::cached || way == access_path::uncached
             ? 16
             : 4;
}

uint32_t expected_multiply_add(uint32_t thread, uint32_t chains, uint32_t operations) {
  const float factor = probes::factor_for(thread);
  uint32_t sum = 0;
  for (uint32_t chain = 0; chain < chains; ++chain) {
    auto value = static_cast<float>(chain);
    for (uint32_t iteration = 0; iteration < operations / chains; ++iteration) {
      value = std::fma(value, factor, factor);
    }
    sum += std::bit_cast<uint32_t>(value);
  }
  return sum;
}

uint32_t expected_sum(access_path way, const probes::read_pattern& where, uint32_t thread) {
  if (way == access_path::registers) {
    return expected_multiply_add(thread, reads_per_round, where.rounds * operations_per_round);
  }
  uint32_t sum = 0;
  for (uint32_t iteration = 0; iteration < where.rounds * reads_per_round; ++iteration) {
    const uint32_t offset =
        where.offset(way, thread, iteration / reads_per_round, iteration % reads_per_round);
    for (uint32_t byte = 0; byte < bytes_per_read(way); byte += 4) {
      sum += probes::hash(offset + byte);
    }
  }
  return sum;
}

void add_sample(latency_samples& all, const probes::kernel_output& got, uint32_t hops, bool right) {
  all.cycles.push_back(static_cast<double>(got.cycles) / hops);
  all.nanoseconds.push_back(static_cast<double>(got.nanoseconds) / hops);
  all.verified = all.verified && right;
}

}  // namespace

probe_runner::probe_runner(int samples)
    : samples_(samples),
      blocks_(static_cast<unsigned>(
          attribute(cudaDevAttrMultiProcessorCount) *
          (attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / int{probes::block_threads}))) {}

void probe_runner::warm_up() {
  constexpr double seconds = 0.2;
  for (double taken = 0; taken < seconds;) {
    taken += launch(access_path::registers, {},
                    {.thread_stride = 0, .round_stride = 0, .mask = 0, .rounds = 1000});
  }
}

bandwidth_samples probe_runner::reread(access_path way, probes::table source,
                                       probes::read_pattern where) {
  // A sample of this length makes launch overhead a few thousandths of the time.
  constexpr double seconds = 0.004;
  if (way == access_path::constant) {
    probes::fill_constant_table(false);
  }
  where.rounds = 16;
  static_cast<void>(launch(way, source, where));
  while (where.rounds < (1U << 20U) && launch(way, source, where) < seconds) {
    where.rounds *= 2;
  }
  return sample(way, source, where);
}

bandwidth_samples probe_runner::read_once(access_path way, const std::byte* data, std::size_t bytes,
                                          uint32_t thread_stride, uint32_t shift) {
  const uint32_t step = threads() * thread_stride;
  const uint32_t round_stride = step * reads_per_round;
  if (bytes - shift < round_stride) {
    throw out_of_memory(
        "ferry bench: the GPU has too little free memory for the hierarchy's table");
  }
  return sample(way, {data},
                {thread_stride, round_stride, static_cast<uint32_t>(bytes - 1), step, shift,
                 static_cast<uint32_t>((bytes - shift) / round_stride)});
}

latency_samples probe_runner::chase_on_chip(access_path way, uint32_t thread_stride) {
  // Not a multiple of any chain's length, or a probe that did nothing would end in the right place.
  const uint32_t hops = way == access_path::registers ? 2048 * operations_per_round : 20'001;
  const uint32_t bytes =
      way == access_path::shared ? probes::small_table_bytes : probes::constant_table_bytes / 2;
  // A texture is indexed by element.
  const uint32_t unit = way == access_path::texture ? 4 : 1;
  std::vector<uint32_t> chain;
  for (uint32_t offset = 0; offset < bytes; offset += 4) {
    chain.push_back(probes::next_in_chain(offset, bytes) / unit);
  }
  device_array<uint32_t> on_gpu(chain.size());
  baseline::memcpy(chain.data(), on_gpu.data(), bytes);
  const texture<uint32_t, 1> fetched(on_gpu);
  probes::fill_constant_table(true);

  constexpr uint32_t thread = 31;
  uint32_t expected = thread * thread_stride;
  for (uint32_t hop = 0; hop < hops; ++hop) {
    expected = probes::next_in_chain(expected, bytes);
  }
  expected =
      way == access_path::registers ? expected_multiply_add(thread, 1, hops) : expected / unit;
  latency_samples all;
  for (int sample = -1; sample < samples_; ++sample) {
    probes::chase_on_chip(way, fetched.get(), thread_stride / unit, hops, result_.data());
    if (const probes::kernel_output got = last_output(); sample >= 0) {
      add_sample(all, got, hops, got.outcome[thread] == expected);
    }
  }
  return all;
}

latency_samples probe_runner::chase_lines(access_path way, std::byte* data, std::size_t bytes) {
  const auto lines = static_cast<uint32_t>(bytes / probes::line_bytes);
  std::vector<uint32_t> order(lines);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937(lines));
  std::vector<uint32_t> next(lines);
  for (uint32_t place = 0; place < lines; ++place) {
    next[order[place]] = order[(place + 1) % lines];
  }
  device_array<uint32_t> on_gpu(lines);
  baseline::memcpy(next.data(), on_gpu.data(), on_gpu.size_bytes());
  probes::link_lines(data, on_gpu.data(), lines);

  constexpr uint32_t hops = 4099;
  // A launch empties L1, so untimed hops refill it. L2 keeps what the first sample loaded.
  constexpr uint32_t hops_to_fill_l1 = 4096;
  const std::size_t l2_bytes = detail::active_backend().properties(current_device().get()).l2_bytes;
  const auto first_lap = static_cast<uint32_t>(std::min(bytes, 2 * l2_bytes) / probes::line_bytes);
  const bool on_host = detail::active_backend().locate(data).kind == detail::memory_kind::pinned;
  latency_samples all;
  std::size_t place = 0;
  for (int sample = 0; sample < samples_; ++sample) {
    const uint32_t untimed = sample == 0 && !on_host ? first_lap : hops_to_fill_l1;
    probes::chase_lines(way, data, order[place], untimed, hops, result_.data());
    place = (place + untimed + hops) % lines;
    const probes::kernel_output got = last_output();
    add_sample(all, got, hops, got.outcome[0] == order[place]);
  }
  return all;
}

device_array<std::byte> probe_runner::large_table() {
  device_array<std::byte> table(std::bit_floor(
      std::min(4 * detail::gib, detail::active_backend().free_device_bytes() / 4 * 3)));
  probes::fill_table(table.data(), table.size());
  return table;
}

double probe_runner::rated_memory_rate() {
  constexpr double transfers_per_clock = 2;
  return transfers_per_clock * attribute(cudaDevAttrMemoryClockRate) / 1e6 *
         attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
}

double probe_runner::launch(access_path way, probes::table source,
                            const probes::read_pattern& where) {
  baseline::memset(result_.data(), std::byte{0}, result_.size_bytes());
  const stopwatch watch;
  probes::launch_reads(way, source, where, blocks_, result_.data());
  baseline::wait();
  return watch.elapsed().count();
}

bandwidth_samples probe_runner::sample(access_path way, probes::table source,
                                       const probes::read_pattern& where) {
  constexpr std::array<uint32_t, 3> checked{0, 517, probes::block_threads - 1};
  std::array<uint32_t, checked.size()> expected{};
  std::ranges::transform(checked, expected.begin(), [&](uint32_t thread) {
    return expected_sum(way, where, threads() - probes::block_threads + thread);
  });
  bandwidth_samples all{std::size_t{threads()} * where.rounds * reads_per_round *
                        bytes_per_read(way)};
  static_cast<void>(launch(way, source, where));
  for (int sample = 0; sample < samples_; ++sample) {
    const double seconds = launch(way, source, where);
    const probes::kernel_output got = last_output();
    all.seconds.push_back(seconds);
    all.cycles.push_back(seconds * 1e9 * static_cast<double>(got.cycles) /
                         static_cast<double>(std::max(got.nanoseconds, 1LL)));
    all.verified = all.verified && std::ranges::equal(checked, expected, {}, [&](uint32_t thread) {
                     return got.outcome[thread];
                   });
  }
  return all;
}

probes::kernel_output probe_runner::last_output() const {
  probes::kernel_output got{};
  baseline::memcpy(result_.data(), &got, sizeof got);
  return got;
}

}  // namespace ferry::tools
