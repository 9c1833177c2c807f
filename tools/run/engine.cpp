// Sends another program's copy through ferry's staging, with the driver's ordering.
#include "engine/cpu_copy.hpp"
#include "engine/lane.hpp"
#include "engine/log.hpp"
#include "engine/staging.hpp"
#include "memory/workers.hpp"
#include "run/driver_backend.hpp"
#include "run/protocol.hpp"
#include "system/backoff.hpp"
#include "system/process.hpp"
#include "system/topology.hpp"

namespace ferry::tools {
namespace {

using detail::memory_kind;
using detail::piece;
using detail::side;

constexpr std::chrono::microseconds idle_stream_latency{200};
constexpr std::chrono::seconds longest_wait_for_topology{5};

/// Copies to or from device memory by DMA alone. A packing kernel would first have to be loaded,
/// and loading a module waits for the whole GPU.
class dma_end final : public detail::device_end {
 public:
  explicit dma_end(detail::leg memory) : memory_(std::move(memory)) {}

  [[nodiscard]] bool takes_any_wire() const noexcept override { return true; }

  void enqueue(detail::byte_range range, std::byte* wire, cudaStream_t stream) const override {
    memory_.for_each_piece(range, wire, [stream](const piece& part) {
      if (part.strided == nullptr) {
        driver_backend::get().copy(part.src, part.dst, static_cast<std::size_t>(part.bytes),
                                   stream);
      } else {
        driver_backend::get().copy_rows(part, stream);
      }
    });
  }

 private:
  detail::leg memory_;
};

/// Puts this thread in relaxed capture mode while it lives. In the default mode, ferry's waits
/// would invalidate a stream capture on another thread.
class relaxed_capture_scope {
 public:
  relaxed_capture_scope() { driver_backend::get().exchange_capture_mode(mode_); }
  relaxed_capture_scope(const relaxed_capture_scope&) = delete;
  relaxed_capture_scope& operator=(const relaxed_capture_scope&) = delete;
  ~relaxed_capture_scope() { driver_backend::get().exchange_capture_mode(mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Whether the last byte of each side is in the same kind of memory as its first, and the device
/// side fits its allocation.
bool within_bounds(const copy_call& call, bool up) {
  driver_backend& gpu = driver_backend::get();
  const copy_side& host = up ? call.src : call.dst;
  const copy_side& device = up ? call.dst : call.src;
  const detail::pointer_info block = gpu.locate(device.data);
  const auto before = static_cast<std::size_t>(device.data - block.begin);
  return before < block.bytes && call.span(device) <= block.bytes - before &&
         gpu.locate(device.data + call.span(device) - 1).kind == memory_kind::device &&
         gpu.locate(host.data + call.span(host) - 1).kind == memory_kind::pageable;
}

/// Reads the CPU topology once, and returns whether it is available. Reading it makes hwloc load
/// its plug-ins, which needs the dynamic loader's lock. Other threads therefore wait with a time
/// limit, since one of them may be in a library's constructor and hold that lock.
bool knows_topology() {
  static constinit std::atomic_flag claimed;
  static constinit std::atomic_flag read;
  static constinit std::atomic_flag overdue;
  if (!read.test() && !claimed.test_and_set()) {
    detail::attempt([] { static_cast<void>(detail::count_cpus()); });
    read.test_and_set();
  }
  for (detail::backoff wait; !read.test() && !overdue.test(); wait.pause()) {
    if (wait.waited() > longest_wait_for_topology) {
      overdue.test_and_set();
    }
  }
  return read.test();
}

/// Waits for the work queued before the copy. Returns false if the stream is busy and the driver
/// might have queued the copy without waiting. It waits on an event because recording one follows
/// the legacy stream's implicit ordering, as a copy does, and synchronising a stream does not.
bool wait_for_earlier_work(const copy_call& call, bool up) {
  driver_backend& gpu = driver_backend::get();
  // The event comes from a pool, because creating or destroying one waits for every copy that other
  // threads have in the driver.
  detail::lane spare;
  spare.mark_idle();
  cudaEvent_t earlier = spare.event(0);
  gpu.record(earlier, call.stream);
  if (!may_be_queued(call, up)) {
    gpu.synchronize(earlier);
    return true;
  }
  for (detail::backoff wait; !gpu.done(earlier); wait.pause()) {
    if (wait.waited() > idle_stream_latency) {
      return false;
    }
  }
  return true;
}

void move_bytes(const copy_call& call, bool up) {
  const auto number = [](std::size_t value) { return static_cast<std::ptrdiff_t>(value); };
  detail::shape rows{.run = number(call.width)};
  rows.push({number(call.rows), number(call.src.pitch), number(call.dst.pitch)});
  const piece all{call.src.data, call.dst.data, number(call.bytes()),
                  call.has_gaps() ? &rows : nullptr};
  if (detail::logging()) {
    detail::log_route(up ? "staged up" : "staged down", up ? "pageable" : "device",
                      up ? "device" : "pageable", all);
  }
  if (!up) {
    detail::prefault_destinations(all, driver_backend::get().current_device());
  }
  const side host = up ? side::src : side::dst;
  stage(up ? detail::direction::up : detail::direction::down,
        detail::host_memory_end({all, host, host, true}),
        dma_end({all, opposite(host), host, true}), all.bytes);
}

std::optional<outcome> reason_to_refuse(const copy_call& call, bool up) {
  if (detail::past_cleanup()) {
    return outcome::no_engine;
  }
  driver_backend& gpu = driver_backend::get();
  const relaxed_capture_scope relaxed;
  if (gpu.is_capturing(call.stream)) {
    return outcome::captured;
  }
  if (!driver_backend::is_in_current_context(call.stream)) {
    return outcome::other_context;
  }
  if (!gpu.enter_current_context()) {
    return outcome::many_contexts;
  }
  if (!gpu.owns((up ? call.dst : call.src).data)) {
    return outcome::other_context;
  }
  if (!within_bounds(call, up)) {
    return outcome::unusual;
  }
  if (!call.has_gaps() && gpu.properties(gpu.current_device()).uses_host_page_tables) {
    return outcome::shared_page_tables;
  }
  if (!knows_topology()) {
    return outcome::no_engine;
  }
  if (!up && detail::workers_for(gpu.current_device()).threads() == 1) {
    return outcome::one_cpu;
  }
  return std::nullopt;
}

outcome accelerate(const copy_call& call, bool up) {
  // An exit or a capture may have begun while this thread waited for the stream lock.
  if (detail::past_cleanup()) {
    return outcome::no_engine;
  }
  const relaxed_capture_scope relaxed;
  if (driver_backend::get().is_capturing(call.stream)) {
    return outcome::captured;
  }
  if (!wait_for_earlier_work(call, up)) {
    return outcome::busy_stream;
  }
  move_bytes(call, up);
  return up ? outcome::accelerated_up : outcome::accelerated_down;
}

std::optional<outcome> refuse(const copy_call& call, bool up) noexcept {
  std::optional<outcome> reason = outcome::failed;
  detail::attempt([&] { reason = reason_to_refuse(call, up); });
  return reason;
}

outcome copy(const copy_call& call, bool up) noexcept {
  // The source is intact after any failure, so the driver can start the copy again.
  outcome result = outcome::failed;
  detail::attempt([&] { result = accelerate(call, up); });
  return result;
}

std::uint64_t id_of(CUcontext context) noexcept {
  std::uint64_t id = 0;
  detail::attempt([&] { id = driver_backend::get().id_of(context); });
  return id;
}

void forget(std::uint64_t destroyed) noexcept {
  detail::attempt([&] { driver_backend::get().forget(destroyed); });
}

}  // namespace
}  // namespace ferry::tools

const ferry::tools::engine_calls ferry_run_engine{ferry::tools::refuse, ferry::tools::copy,
                                                  ferry::tools::id_of, ferry::tools::forget};
