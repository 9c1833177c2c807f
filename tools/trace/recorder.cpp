#include "trace/recorder.hpp"

#include "driver/loaded_driver.hpp"
#include "system/pages.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <bit>

namespace ferry::tools {
namespace {

using direction = recording::direction;
using memory = recording::memory;

/// Smaller pinned blocks are not worth a finding when they go unused.
constexpr std::size_t smallest_watched = 64 * detail::mib;

memory memory_of(const copy_side& side) {
  if (side.type == CU_MEMORYTYPE_ARRAY) {
    return memory::device;
  }
  const std::optional<detail::pointer_info> found = locate_in_driver(side.data);
  switch (found ? found->kind : detail::memory_kind::managed) {
    case detail::memory_kind::pageable: return memory::pageable;
    case detail::memory_kind::pinned: return memory::pinned;
    case detail::memory_kind::device: return memory::device;
    case detail::memory_kind::managed: break;
  }
  return memory::other;
}

unsigned char class_of(std::size_t bytes) {
  return static_cast<unsigned char>(std::bit_width(bytes));
}

std::uint32_t this_thread() {
  // glibc has gettid() only from 2.30, and the wheel serves 2.28.
  thread_local const auto id = static_cast<std::uint32_t>(syscall(SYS_gettid));
  return id;
}

recording::group_key key_of(const copy_call& call) {
  const memory from = memory_of(call.src);
  const memory to = memory_of(call.dst);
  recording::group_key key{.asynchronous = call.asynchronous, .size_class = class_of(call.bytes())};
  if (from == memory::device) {
    key.way = to == memory::device ? direction::device : direction::down;
  } else {
    key.way = to == memory::device ? direction::up : direction::host;
  }
  // `ferry run` leaves copies that are not plain to the driver, so no saving may be claimed for
  // them.
  key.host_memory = !call.plain ? memory::other : (from == memory::device ? to : from);
  key.row_class = call.plain && call.has_gaps() ? class_of(call.width) : 0;
  key.untouched = key.way == direction::down && key.host_memory == memory::pageable &&
                  call.bytes() >= smallest_accelerated &&
                  detail::is_mostly_untouched(call.dst.data, call.span(call.dst));
  return key;
}

}  // namespace

std::optional<std::uint16_t> recorder::before_copy(const copy_call& call,
                                                   std::uint32_t correlation) {
  recording::group_key key = key_of(call);
  used(call.src.data);
  used(call.dst.data);
  const std::scoped_lock lock(mutex_);
  // Frameworks make many dense copies within the GPU, and no finding is about them.
  if (key.way != direction::device || key.row_class != 0) {
    key.site =
        sites_.here(key.host_memory == memory::pageable && call.bytes() >= smallest_accelerated);
  }
  const std::optional<std::uint16_t> group = group_of(key);
  if (group) {
    recent_[correlation % recent_.size()] = {correlation, *group};
  }
  return group;
}

std::optional<std::uint16_t> recorder::before_allocation(recording::call kind, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  return group_of({.site = sites_.here(bytes >= smallest_accelerated), .kind = kind});
}

void recorder::copied(std::uint16_t group, std::size_t bytes, interval time) {
  const std::scoped_lock lock(mutex_);
  count(group, bytes, time);
}

void recorder::allocated(std::uint16_t group, const std::byte* data, std::size_t bytes,
                         interval time) {
  const std::scoped_lock lock(mutex_);
  count(group, bytes, time);
  recording::group& totals = into_.groups.items[group];
  totals.repeats += totals.releases > totals.repeats ? 1 : 0;
  const bool watched = totals.key.kind == recording::call::pin && bytes >= smallest_watched;
  totals.unused_bytes += watched ? bytes : 0;
  blocks_[data] = {bytes, group, watched};
}

std::optional<recorder::block> recorder::before_release(const std::byte* data) {
  const std::scoped_lock lock(mutex_);
  const auto known = blocks_.extract(data);
  return known ? std::optional(known.mapped()) : std::nullopt;
}

void recorder::released(const block& gone, interval time) {
  const std::scoped_lock lock(mutex_);
  recording::group& totals = into_.groups.items[gone.group];
  ++totals.releases;
  totals.nanoseconds += time.end - time.begin;
  add_event({time.begin, time.end, gone.bytes, this_thread(), gone.group,
             recording::event::kind::release, direction::none});
}

void recorder::not_released(const std::byte* data, const block& kept) {
  const std::scoped_lock lock(mutex_);
  blocks_.emplace(data, kept);
}

void recorder::used(const std::byte* address) {
  const std::scoped_lock lock(mutex_);
  auto around = blocks_.upper_bound(address);
  if (around == blocks_.begin()) {
    return;
  }
  auto& [begin, held] = *--around;
  if (held.unused && address < begin + held.bytes) {
    held.unused = false;
    into_.groups.items[held.group].unused_bytes -= held.bytes;
  }
}

void recorder::ran_on_gpu(std::uint32_t correlation, const recording::event& copy) {
  const std::scoped_lock lock(mutex_);
  add_event(copy);
  if (recent_copy& call = recent_[correlation % recent_.size()];
      call.correlation == correlation && correlation != 0) {
    recording::group& totals = into_.groups.items[call.group];
    ++totals.gpu_count;
    totals.gpu_nanoseconds += copy.end - copy.begin;
  }
}

std::optional<std::uint16_t> recorder::group_of(const recording::group_key& key) {
  if (const auto known = groups_.find(key); known != groups_.end()) {
    return known->second;
  }
  if (into_.groups.full()) {
    ++into_.dropped_calls;
    return std::nullopt;
  }
  recording::group made{};
  made.key = key;
  return groups_[key] = into_.groups.push(made);
}

void recorder::count(std::uint16_t group, std::size_t bytes, interval time) {
  recording::group& totals = into_.groups.items[group];
  ++totals.count;
  totals.bytes += bytes;
  totals.nanoseconds += time.end - time.begin;
  add_event({time.begin, time.end, bytes, this_thread(), group, recording::event::kind::call,
             totals.key.way});
}

void recorder::add_event(const recording::event& happened) {
  if (!into_.has_timeline) {
    return;
  }
  if (into_.events.full()) {
    ++into_.dropped_events;
  } else {
    into_.events.push(happened);
  }
}

}  // namespace ferry::tools
