// The reservations of the simulated address space, and the mappings in them.
#include "backend/host/address_space.hpp"
#include "backend/host/faults.hpp"

#include <sys/mman.h>

#include <cstring>

namespace ferry::detail {

bool address_space::allocation::is_mapped(const std::byte* begin, const std::byte* end) const {
  if (!reserved) {
    return true;
  }
  auto each = mappings.upper_bound(begin);
  if (each == mappings.begin()) {
    return false;
  }
  for (--each; each != mappings.end() && each->first <= begin && begin < end; ++each) {
    begin = std::max(begin, each->first + each->second);
  }
  return begin >= end;
}

std::byte* address_space::reserve(int device, std::size_t bytes) {
  require_valid(bytes != 0 && bytes % device_frame_bytes == 0);
  allocation made{.kind = memory_kind::device,
                  .device = device,
                  .bytes = bytes,
                  .addresses = page_mapping(bytes),
                  .contents = page_mapping(bytes),
                  .reserved = true};
  std::byte* data = made.addresses.data();
  mprotect(data, bytes, PROT_NONE);
  const std::scoped_lock lock(mutex_);
  allocations_.emplace(data, std::move(made));
  return data;
}

void address_space::unreserve(std::byte* address, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const allocation& held = reservation_around(address, bytes);
  require_valid(held.bytes == bytes && held.mappings.empty());
  allocations_.erase(address);
}

void address_space::map(std::byte* address, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  add_mapping(address, bytes);
}

void address_space::remap(std::byte* from, std::byte* to, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  remove_mapping(from, bytes);
  add_mapping(to, bytes);
}

void address_space::unmap(std::byte* address, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  remove_mapping(address, bytes);
}

void address_space::add_mapping(std::byte* address, std::size_t bytes) {
  allocation& held = reservation_around(address, bytes);
  auto& mappings = held.mappings;
  const auto after = mappings.lower_bound(address);
  require_valid(!held.is_mapped(address, address + 1) &&
                (after == mappings.end() || after->first >= address + bytes));
  device_usage& usage = usage_[held.device];
  refuse_if(usage.allocated + usage.cached + bytes > device_capacity, cudaErrorMemoryAllocation);
  // CUDA does not promise that new memory is zero.
  std::memset(held.contents.data() + (address - held.addresses.data()), 0xcd, bytes);
  mappings.emplace(address, bytes);
  usage.allocated += bytes;
}

void address_space::remove_mapping(std::byte* address, std::size_t bytes) {
  allocation& held = reservation_around(address, bytes);
  auto& mappings = held.mappings;
  const auto found = mappings.find(address);
  require_valid(found != mappings.end() && found->second == bytes);
  mappings.erase(found);
  madvise(held.contents.data() + (address - held.addresses.data()), bytes, MADV_DONTNEED);
  usage_[held.device].allocated -= bytes;
}

address_space::allocation& address_space::reservation_around(const std::byte* address,
                                                             std::size_t bytes) {
  const auto found = meeting(address, address + 1);
  require_valid(found != allocations_.end() && found->second.reserved && bytes != 0 &&
                (position_of(address) | bytes) % device_frame_bytes == 0 &&
                address + bytes <= found->first + found->second.bytes);
  return allocations_.at(found->first);
}

}  // namespace ferry::detail
