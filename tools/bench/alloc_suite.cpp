#include "backend/backend.hpp"
#include "bench/arena.hpp"
#include "bench/baseline.hpp"
#include "bench/suites.hpp"
#include "bench/table.hpp"
#include "system/byte_size.hpp"

#include <ferry/array.hpp>
#include <ferry/fill.hpp>
#include <ferry/pool.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace ferry::tools {
namespace {

using detail::active_backend;
using detail::format_byte_size;

template <class T>
void measure_fill_with(bench_run& run, arena& device, std::size_t bytes, const T& value,
                       comparison& table) {
  const std::size_t count = detail::divide_up(bytes, sizeof(T));
  bytes = count * sizeof(T);
  const auto poison = [&](bool checked) {
    if (checked) {
      device.poison(device.data(), bytes);
    }
  };
  const auto repeats = [&](const auto& expected) {
    const std::byte* got = device.read(device.data(), bytes).data();
    constexpr std::size_t period = sizeof expected;
    return std::ranges::equal(std::span(got, period), std::as_bytes(std::span(&expected, 1))) &&
           std::memcmp(got, got + period, bytes - period) == 0;
  };
  constexpr std::byte byte{0x3c};
  const std::array cases{
      bench_case{"cudaMemset", [&] { baseline::memset(device.data(), byte, bytes); }, poison,
                 [&] { return repeats(byte); }},
      bench_case{"ferry",
                 [&] { fill(view<T, 1>(reinterpret_cast<T*>(device.data()), {count}), value); },
                 poison, [&] { return repeats(value); }}};
  const std::string variant = fmt::format("fill with {} B", sizeof(T));
  table.add(variant, run.measure({variant, "device", bytes}, cases, run.repeat(50, 3)));
}

void measure_fill(bench_run& run, std::size_t bytes) {
  const std::array<float, 3> triple{1.1F, -2.2F, 3.3F};
  arena device(memory_kind::device, bytes + sizeof triple);
  comparison table;
  measure_fill_with(run, device, bytes, triple[0], table);
  measure_fill_with(run, device, bytes, triple, table);
  table.print(fmt::format("Filling {} of device memory", format_byte_size(bytes)));
}

void measure_pinning(bench_run& run, std::size_t bytes) {
  const auto is_pinned = [bytes](const void* data) {
    const detail::pointer_info found = active_backend().locate(data);
    return found.kind == memory_kind::pinned && found.bytes >= bytes;
  };
  void* theirs = nullptr;
  const auto release_theirs = [&](bool /*checked*/) {
    if (theirs != nullptr) {
      active_backend().release(memory_kind::pinned, std::exchange(theirs, nullptr));
    }
  };
  const bench_case cuda{
      "cudaHostAlloc",
      [&] { theirs = active_backend().allocate(memory_kind::pinned, bytes, pin_flags::none); },
      release_theirs, [&] { return is_pinned(theirs); }};
  pinned_array<std::byte> ours;
  const auto allocate = [&] { ours = pinned_array<std::byte>(bytes); };
  const auto verify = [&] { return is_pinned(ours.data()); };
  const auto release = [&](bool /*checked*/) {
    ours = {};
    active_backend().synchronize_device();
  };
  const auto release_and_trim = [&](bool checked) {
    release(checked);
    trim();
  };
  const auto cycle = [&] {
    ours = {};
    allocate();
  };
  const std::array cases{
      cuda, bench_case{"ferry, new", allocate, release_and_trim, verify},
      bench_case{"ferry, cached", allocate, release, verify},
      bench_case{.name = "ferry, released and cached", .run = cycle, .verify = verify}};
  const std::vector<result> results =
      run.measure({"pin", "none", bytes, figure_scale::microseconds()}, cases, run.repeat(5, 2));
  release_theirs(false);
  text_table rows{{"", "us", "x cudaHostAlloc"}};
  for (const result& each : results) {
    rows.push_back(
        {each.name, format_result(each), format_figure(results.front().figure() / each.figure())});
  }
  print_table(fmt::format("Allocating {} of pinned memory (medians)", format_byte_size(bytes)),
              rows);
}

}  // namespace

void measure_alloc(bench_run& run) {
  const std::size_t bytes = run.size(detail::gib, 64 * detail::mib);
  measure_fill(run, bytes);
  measure_pinning(run, bytes);
}

}  // namespace ferry::tools
