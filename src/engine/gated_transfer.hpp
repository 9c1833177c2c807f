#pragma once

#include "engine/feeder.hpp"
#include "engine/slot_tasks.hpp"
#include "engine/stream_order.hpp"

// The steps of an asynchronous copy that need the CPU. All of a step's GPU work is queued before
// the call returns, and each DMA is *gated*: the stream first waits for a feeder's counter.
//
// The feeder's job is posted before the first gate is queued, and the CPU work that opens a gate
// needs only what is ahead of that gate on the stream. So whatever has been queued ends by itself,
// even if this or any other thread then blocks in CUDA.
namespace ferry::detail {

/// What such a step needs on the host. Its feeder keeps this until the step has ended.
struct host_work {
  /// Runs once the stream has reached the step, before any packing.
  std::function<void()> first;
  std::unique_ptr<host_packer> packer;
};

// These return null, with nothing queued, if the step has to hold its caller instead. `device` must
// be current, and `limits` must live as long as `host`. After a failure nothing is left running.

[[nodiscard]] std::shared_ptr<feeder_job> start_gated(direction way, host_work host,
                                                      const device_packer& packer,
                                                      std::ptrdiff_t bytes, int device,
                                                      stream_order& order, const tuning& limits);

[[nodiscard]] std::shared_ptr<feeder_job> start_on_host(std::function<void()> work, int device,
                                                        stream_order& order);

}  // namespace ferry::detail
