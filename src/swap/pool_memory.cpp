#include "swap/pool_memory.hpp"

#include "system/byte_size.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>

namespace ferry::detail {
namespace {

constexpr std::size_t smallest_reservation = gib;

/// At this size a mapping costs a thirtieth of the time that its bytes take on a PCIe 5 link. A
/// larger one would keep more memory from the driver while only part of it is allocated.
constexpr std::size_t largest_mapping = 256 * mib;

std::byte* align_up(std::byte* data, std::size_t alignment) {
  return address_at(round_up<position>(position_of(data), alignment));
}

/// The first range that ends after `address`.
template <class Ranges>
auto first_past(Ranges& ranges, std::byte* address) {
  const auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) {
    return after;
  }
  const auto before = std::prev(after);
  return before->first + before->second > address ? before : after;
}

}  // namespace

pool_memory::pool_memory(backend& gpu, const context& home)
    : home_(home), driver_(gpu.virtual_memory()), page_(driver_.page_bytes()) {
  if (page_ == 0) {
    throw error(fmt::format(
        "ferry::swap_pool: device {} ({}) or its driver has no virtual memory management; park the "
        "data in a compressed_array instead",
        home.device(), gpu.properties(home.device()).name));
  }
}

pool_memory::~pool_memory() {
  home_.release_if_alive([this] {
    unmap_all();
    for (auto each = reservations_.begin(); each != reservations_.end();) {
      driver_.unreserve(each->first, each->second);
      each = reservations_.erase(each);
    }
  });
}

std::byte* pool_memory::take(std::size_t bytes, std::size_t alignment) {
  auto best = free_by_size_.lower_bound({bytes, nullptr});
  if (best != free_by_size_.end() &&
      align_up(best->second, alignment) + bytes > best->second + best->first) {
    best = free_by_size_.lower_bound({bytes + alignment, nullptr});
  }
  std::byte* start = best != free_by_size_.end() ? best->second : nullptr;
  if (start == nullptr) {
    // The last page stays unused, so that nothing can run on into the next reservation.
    const std::size_t usable = round_up(std::max(bytes, smallest_reservation), page_);
    start = driver_.reserve(usable + page_);
    reservations_.emplace(start, usable + page_);
    add_free(start, usable);
  }
  const auto range = free_.find(start);
  const std::byte* end = start + range->second;
  std::byte* data = align_up(start, alignment);
  remove_free(range);
  add_free(start, static_cast<std::size_t>(data - start));
  add_free(data + bytes, static_cast<std::size_t>(end - data) - bytes);
  allocations_.emplace(data, bytes);
  allocated_ += bytes;
  return data;
}

void pool_memory::give_back(std::byte* data) {
  const std::size_t bytes = allocations_.extract(data).mapped();
  allocated_ -= bytes;
  std::byte* start = data;
  std::byte* end = data + bytes;
  for (auto each = first_past(free_, data - 1); each != free_.end() && each->first <= end;) {
    start = std::min(start, each->first);
    end = std::max(end, each->first + each->second);
    remove_free(each++);
  }
  add_free(start, static_cast<std::size_t>(end - start));
  for (auto each = first_past(mappings_, data);
       each != mappings_.end() && each->first < data + bytes;) {
    const bool unused = each->first >= start && each->first + each->second <= end;
    each = unused ? unmap(each) : std::next(each);
  }
}

range_map pool_memory::missing(std::byte* data, std::size_t bytes) const {
  range_map gaps;
  add_missing(data, bytes, gaps);
  return gaps;
}

range_map pool_memory::all_missing() const {
  range_map gaps;
  for (const auto& [data, bytes] : allocations_) {
    add_missing(data, bytes, gaps);
  }
  return gaps;
}

void pool_memory::add_missing(std::byte* data, std::size_t bytes, range_map& gaps) const {
  for (std::byte* page = data - position_of(data) % page_; page < data + bytes; page += page_) {
    const auto mapping = first_past(mappings_, page);
    if (mapping != mappings_.end() && mapping->first <= page) {
      continue;
    }
    auto* last = gaps.empty() ? nullptr : &*gaps.rbegin();
    const std::byte* reached = last != nullptr ? last->first + last->second : nullptr;
    if (last != nullptr && reached == page && last->second < largest_mapping) {
      last->second += page_;
    } else if (last == nullptr || reached <= page) {
      gaps.emplace_hint(gaps.end(), page, page_);
    }
  }
}

void pool_memory::map(std::byte* address, std::size_t bytes) {
  driver_.map(address, bytes);
  mappings_.emplace(address, bytes);
  mapped_ += bytes;
}

void pool_memory::map_from(pool_memory& other, range_map& missing) {
  std::multimap<std::size_t, std::byte*> by_size;
  for (const auto& [address, bytes] : other.mappings_) {
    by_size.emplace(bytes, address);
  }
  for (auto each = missing.begin(); each != missing.end() && !by_size.empty();) {
    const auto [address, bytes] = *each;
    const auto donor = by_size.extract(bytes);
    if (!donor) {
      ++each;
      continue;
    }
    driver_.remap(donor.mapped(), address, bytes);
    other.mappings_.erase(donor.mapped());
    other.mapped_ -= bytes;
    mappings_.insert(missing.extract(each++));
    mapped_ += bytes;
  }
}

void pool_memory::unmap_all() {
  while (!mappings_.empty()) {
    unmap(mappings_.begin());
  }
}

range_map::iterator pool_memory::unmap(range_map::iterator mapping) {
  driver_.unmap(mapping->first, mapping->second);
  mapped_ -= mapping->second;
  return mappings_.erase(mapping);
}

void pool_memory::add_free(std::byte* data, std::size_t bytes) {
  if (bytes != 0) {
    free_.emplace(data, bytes);
    free_by_size_.emplace(bytes, data);
  }
}

void pool_memory::remove_free(range_map::iterator range) {
  free_by_size_.erase({range->second, range->first});
  free_.erase(range);
}

}  // namespace ferry::detail
