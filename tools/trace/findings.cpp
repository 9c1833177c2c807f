#include "trace/findings.hpp"

#include "driver/copy_call.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

namespace ferry::tools {
namespace {

constexpr std::size_t largest_tiny_copy = 65535;
constexpr std::size_t widest_narrow_row = 63;
/// A call that only queues its copy takes a few microseconds.
constexpr double shortest_block_seconds = 50e-6;

struct rule {
  const char* id;
  const char* what;
  const char* remedy;
  /// At one site.
  std::size_t fewest_calls;
};

constexpr rule pageable{
    "pageable-copies", "copies of pageable memory",
    "Start the program with ferry run, or copy with ferry::copy or ferry.to_device.", 1};
constexpr rule tiny{"tiny-copies", "copies under 64 KiB",
                    "Send them as one: a ferry::batch, or ferry.to_device of a list or dict.", 100};
constexpr rule narrow{"narrow-rows", "2D copies of rows under 64 B",
                      "Copy the same view with ferry::copy, which packs the rows.", 1};
constexpr rule blocked{"blocked-async", "asynchronous copies that held their caller",
                       "Only pinned memory is copied in the background: use a ferry::pinned_array, "
                       "or ferry.prefetch for a loader. It pays if the caller has other work.",
                       1};
constexpr rule pinning{"repeated-pinning", "pinnings of host memory",
                       "Keep the block, or use ferry::pinned_array, which caches released ones.",
                       4};
constexpr rule allocation{
    "repeated-allocation", "allocations of device memory",
    "Keep the block, or use a pool: a ferry::device_array made with a stream.", 4};
constexpr rule unused{"unused-pinned", "pinnings of large blocks that no copy used",
                      "Unless kernels or batch copies use them, which a trace does not see, leave "
                      "them pageable, so that the machine can use that memory.",
                      1};

class ledger {
 public:
  explicit ledger(std::span<const row> rates) : rates_(rates) {}

  void add(const call_group& calls) {
    if (calls.count == 0) {
      return;
    }
    if (calls.call == "copy") {
      add_copies(calls);
      return;
    }
    const double unused_seconds = calls.seconds * share(calls.unused_bytes, calls.bytes);
    if (calls.repeats > 0) {
      charge(calls.call == "pin" ? pinning : allocation, calls, calls.seconds,
             calls.seconds * share(calls.repeats, calls.count));
    }
    if (calls.unused_bytes > 0) {
      call_group idle = calls;
      idle.bytes = calls.unused_bytes;
      idle.count = std::max<std::size_t>(
          calls.unused_bytes / std::max<std::size_t>(calls.bytes / calls.count, 1), 1);
      charge(unused, idle, unused_seconds, unused_seconds);
    }
  }

  [[nodiscard]] std::vector<waste> findings() const {
    std::vector<waste> all;
    for (const auto& [key, found] : found_) {
      if (found.count >= key.first->fewest_calls) {
        all.push_back(found);
      }
    }
    std::ranges::sort(all, [](const waste& a, const waste& b) {
      return std::tie(b.seconds, a.id, a.site) < std::tie(a.seconds, b.id, b.site);
    });
    return all;
  }

 private:
  static double share(std::size_t part, std::size_t whole) {
    return static_cast<double>(part) / static_cast<double>(std::max<std::size_t>(whole, 1));
  }

  /// The row of that kind with the size nearest below, or else the smallest.
  [[nodiscard]] const row* rate_for(std::string_view variant, std::string_view direction,
                                    std::size_t bytes) const {
    const row* best = nullptr;
    for (const row& each : rates_) {
      if (each.variant == variant && each.direction == direction && each.sound() &&
          each.figure() > 0 && (best == nullptr || each.bytes <= bytes)) {
        best = &each;
      }
    }
    return best;
  }

  /// `seconds` less what ferry would take for the same bytes.
  [[nodiscard]] std::optional<double> saving_of(const call_group& calls, double seconds,
                                                std::string_view variant, std::size_t bytes) const {
    const row* rate = rate_for(variant, calls.direction, bytes);
    if (rate == nullptr) {
      return std::nullopt;
    }
    return std::max(0.0, seconds - static_cast<double>(calls.bytes) / 1e9 / rate->figure());
  }

  void add_copies(const call_group& calls) {
    const bool crosses = calls.direction == "up" || calls.direction == "down";
    const bool is_pageable = crosses && calls.memory == "pageable";
    const std::size_t each = calls.bytes / calls.count;
    // A call also waits for the work before it, which no faster copy would shorten.
    const double on_gpu = calls.gpu_seconds.value_or(calls.seconds);
    const double copying = is_pageable ? std::min(on_gpu, calls.seconds) : on_gpu;
    std::optional<double> saving;
    if (crosses && each <= largest_tiny_copy) {
      const row* call = rate_for("one small copy", calls.direction, 0);
      const double unhindered =
          call == nullptr ? calls.seconds : static_cast<double>(calls.count) * call->figure() / 1e6;
      const double seconds = std::min(calls.seconds, unhindered);
      charge(tiny, calls, seconds, saving_of(calls, seconds, "dense", calls.bytes));
      return;
    }
    if (calls.row_bytes > 0 && calls.row_bytes <= widest_narrow_row && calls.direction != "host") {
      saving = saving_of(calls, copying, "narrow rows", each);
      charge(narrow, calls, copying, saving);
    } else if (is_pageable && each >= (calls.direction == "up" ? smallest_accelerated
                                                               : smallest_accelerated_download)) {
      saving = saving_of(calls, copying, calls.untouched ? "untouched" : "dense", each);
      charge(pageable, calls, copying, saving);
    }
    // An asynchronous copy of pageable memory blocks its caller. Count only the time that remains
    // after the saving above, so that no second is saved twice.
    if (is_pageable && calls.asynchronous &&
        calls.seconds > shortest_block_seconds * static_cast<double>(calls.count)) {
      const double held = calls.seconds - saving.value_or(0);
      charge(blocked, calls, held, held);
    }
  }

  void charge(const rule& broken, const call_group& calls, double seconds,
              std::optional<double> saving) {
    const waste nothing{.id = broken.id,
                        .site = calls.site,
                        .saving = 0,
                        .what = broken.what,
                        .remedy = broken.remedy};
    waste& found = found_.try_emplace({&broken, calls.site}, nothing).first->second;
    found.count += calls.count;
    found.bytes += calls.bytes;
    found.seconds += seconds;
    found.saving = found.saving && saving ? std::optional(*found.saving + *saving) : std::nullopt;
  }

  std::span<const row> rates_;
  std::map<std::pair<const rule*, std::string>, waste> found_;
};

}  // namespace

std::vector<waste> find_waste(std::span<const call_group> calls, std::span<const row> rates) {
  ledger all(rates);
  for (const call_group& each : calls) {
    all.add(each);
  }
  return all.findings();
}

bool needs_rates(std::span<const call_group> calls) {
  return std::ranges::any_of(find_waste(calls, {}), [](const waste& each) { return !each.saving; });
}

}  // namespace ferry::tools
