#include "backend/backend.hpp"
#include "bench/baseline.hpp"
#include "bench/copy_cases.hpp"
#include "bench/suites.hpp"
#include "bench/table.hpp"
#include "system/pages.hpp"

#include <ferry/event.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <optional>

namespace ferry::tools {
namespace {

using detail::active_backend;

void copy_by_kernel(const std::byte* src, std::byte* dst, std::size_t bytes) {
  active_backend().copy_strided({src, dst, static_cast<std::ptrdiff_t>(bytes)}, cudaStreamLegacy);
  baseline::wait();
}

void migrate(const std::byte* managed, std::size_t bytes, int device) {
  active_backend().prefetch(managed, bytes, device, cudaStreamLegacy);
  baseline::wait();
}

void touch_pages(const volatile std::byte* managed, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += detail::page_bytes()) {
    [[maybe_unused]] const std::byte loaded = managed[at];
  }
}

std::vector<bench_case> managed_uploads(endpoints ends, std::size_t bytes, int device) {
  const copy_pattern all = copy_pattern::dense(bytes);
  const auto to_host = [bytes](const std::byte* src, std::byte* /*dst*/) {
    migrate(src, bytes, cudaCpuDeviceId);
  };
  const auto by_memcpy = [bytes](const std::byte* src, std::byte* dst) {
    baseline::memcpy(src, dst, bytes);
  };
  const auto by_kernel = [bytes](const std::byte* src, std::byte* dst) {
    copy_by_kernel(src, dst, bytes);
  };
  // The kernel that then reads the pages runs at the speed of GPU memory, and adds little.
  const auto by_prefetch = [=](const std::byte* src, std::byte* dst) {
    migrate(src, bytes, device);
    copy_by_kernel(src, dst, bytes);
  };
  return {copy_case("managed", ends, all, by_memcpy, cache_state::cold, to_host),
          copy_case("managed-faults", ends, all, by_kernel, cache_state::cold, to_host),
          copy_case("managed-prefetch", ends, all, by_prefetch, cache_state::cold, to_host)};
}

std::vector<bench_case> managed_downloads(endpoints ends, std::size_t bytes, int device) {
  const copy_pattern all = copy_pattern::dense(bytes);
  const auto to_host = [bytes](std::byte* /*src*/, const std::byte* dst) {
    migrate(dst, bytes, cudaCpuDeviceId);
  };
  const auto write_on_device = [=](const std::byte* src, std::byte* dst) {
    migrate(dst, bytes, device);
    copy_by_kernel(src, dst, bytes);
  };
  const auto by_memcpy = [bytes](const std::byte* src, std::byte* dst) {
    baseline::memcpy(src, dst, bytes);
  };
  const auto by_faults = [bytes](std::byte* /*src*/, const std::byte* dst) {
    touch_pages(dst, bytes);
  };
  return {copy_case("managed", ends, all, by_memcpy, cache_state::cold, to_host),
          copy_case("managed-faults", ends, all, by_faults, cache_state::cold, write_on_device),
          copy_case("managed-prefetch", ends, all, to_host, cache_state::cold, write_on_device)};
}

/// Times pinned copies with CUDA events, which shows how much overhead the wall clock's figures
/// hold.
bench_case pinned_by_events(endpoints ends, std::size_t bytes) {
  constexpr int copies = 3;
  struct timer {
    stream queue = stream();
    event start = event();
    event end = event();
  };
  const auto marks = std::make_shared<timer>();
  const bench_case bare =
      copy_case("", ends, copy_pattern::dense(bytes), [=](std::byte* src, std::byte* dst) {
        active_backend().copy(src, dst, bytes, marks->queue);
      });
  const auto loop = [=] {
    marks->start.record(marks->queue);
    for (int iteration = 0; iteration < copies; ++iteration) {
      bare.prepare(false);
      bare.run();
    }
    marks->end.record(marks->queue);
    marks->queue.synchronize();
  };
  // Verification makes a separate copy, because poisoning inside the loop would be timed.
  const auto verify = [=] {
    bare.prepare(true);
    bare.run();
    marks->queue.synchronize();
    return bare.verify();
  };
  return {.name = "pinned-by-events", .run = loop, .verify = verify, .own_seconds = [=] {
            return marks->end.since(marks->start).count() / copies;
          }};
}

void print_direction(const std::vector<result>& results, int repeat) {
  const result& pinned = *std::ranges::find(results, "pinned", &result::name);
  text_table rows{{"", "total ms", "GB/s", "of pinned"}};
  for (const result& each : results) {
    if (!each.verified) {
      rows.push_back(
          {each.name, "-", "-", "-", each.skipped.empty() ? "WRONG BYTES" : each.skipped});
      continue;
    }
    rows.push_back(
        {each.name,
         format_figure(std::accumulate(each.samples.begin(), each.samples.end(), 0.0) * 1e3),
         format_result(each),
         fmt::format("{:.0f}%", 100 * pinned.median_sample() / each.median_sample())});
  }
  print_table(
      fmt::format(
          "{} {}, {} times (GB/s is the median)", detail::format_byte_size(pinned.work.bytes),
          pinned.work.direction == "up" ? "up, host to device" : "down, device to host", repeat),
      rows);
}

}  // namespace

void measure_copy(bench_run& run) {
  const std::size_t bytes = run.size(128 * detail::mib, 128 * detail::mib);
  const int repeat = run.repeat(100, 3);
  const int device_number = run.options().device;
  const bool maps = active_backend().properties(device_number).maps_host_memory;
  arena_pair pageable(memory_kind::pageable, bytes);
  arena_pair pinned(memory_kind::pinned, bytes, maps ? pin_flags::mapped : pin_flags::none);
  arena_pair combined(memory_kind::pinned, bytes, pin_flags::write_combined);
  arena_pair device(memory_kind::device, bytes);
  std::optional<arena_pair> managed;
  if (run.managed_skipped().empty()) {
    managed.emplace(memory_kind::managed, bytes);
  }
  for (const bool up : {true, false}) {
    std::vector<bench_case> cases{
        cuda_copy_case("pageable", endpoints_for(up, pageable, device), bytes),
        cuda_copy_case("pinned", endpoints_for(up, pinned, device), bytes),
        pinned_by_events(endpoints_for(up, pinned, device), bytes),
        cuda_copy_case("write-combined", endpoints_for(up, combined, device), bytes),
        copy_case("mapped", endpoints_for(up, pinned, device), copy_pattern::dense(bytes),
                  [bytes](std::byte* src, std::byte* dst) {
                    const auto seen_by_kernel = [](std::byte* data) {
                      return static_cast<std::byte*>(active_backend().locate(data).device_address);
                    };
                    copy_by_kernel(seen_by_kernel(src), seen_by_kernel(dst), bytes);
                  })};
    cases.back().skipped = maps ? "" : "this GPU cannot address host memory";
    if (managed) {
      std::ranges::move((up ? managed_uploads : managed_downloads)(
                            endpoints_for(up, *managed, device), bytes, device_number),
                        std::back_inserter(cases));
    } else {
      for (const char* name : {"managed", "managed-faults", "managed-prefetch"}) {
        cases.push_back({.name = name, .skipped = run.managed_skipped()});
      }
    }
    cases.push_back(ferry_copy_case("ferry", endpoints_for(up, pageable, device), bytes));
    print_direction(run.measure({"cold", direction_name(up), bytes}, cases, repeat), repeat);
  }
}

}  // namespace ferry::tools
