#include "engine/gated_transfer.hpp"

#include "backend/status.hpp"
#include "engine/ordered_scratch.hpp"
#include "engine/staged_transfer.hpp"
#include "memory/workers.hpp"
#include "system/backoff.hpp"
#include "system/progress_hook.hpp"

#include <ferry/error.hpp>

#include <algorithm>
#include <utility>

namespace ferry::detail {
namespace {

using enqueue_function = std::function<void(const feeder_job&, cudaStream_t)>;

/// Waits for the stream. False if CUDA refused, and its work may still be running.
bool has_stopped(cudaStream_t stream, backend& gpu) {
  try {
    gpu.synchronize(stream);
    return true;
  } catch (const cuda_error& failure) {
    return is_sticky(failure.code());
  }
}

/// Posts a job, and has `enqueue` put its step on the stream.
std::shared_ptr<feeder_job> post_and_enqueue(feeder_lease& lease, std::size_t tasks,
                                             feeder_job::work work, const enqueue_function& enqueue,
                                             int device, stream_order& order) {
  // A hook may call ferry, and so queue a step of its own in the middle of this one.
  const progress_hook::suspended no_hooks;
  std::shared_ptr<feeder_job> job;
  try {
    order.on_device(device, [&](cudaStream_t stream) {
      job = lease.post(tasks, std::move(work));
      try {
        enqueue(*job, stream);
      } catch (...) {
        if (!has_stopped(stream, order.gpu())) {
          job->abandon_and_keep_memory();
        }
        throw;
      }
    });
  } catch (const std::exception& failure) {
    if (job != nullptr) {
      job->abandon();
    }
    // Some virtual GPUs cannot wait for a counter, and refuse the step's first call.
    const auto* refusal = dynamic_cast<const cuda_error*>(&failure);
    if (refusal == nullptr || refusal->code() != cudaErrorNotSupported) {
      throw;
    }
    return nullptr;
  }
  return job;
}

/// Both halves of a staged step. The caller queues the GPU's while the feeder may already be
/// running the CPU's.
class gated_transfer {
 public:
  gated_transfer(const staged_copy& copy, host_work host, std::ptrdiff_t bytes,
                 std::shared_ptr<staging_window> window, std::size_t window_bytes)
      : tasks_(copy, {0, bytes}, {window->data(), window_bytes},
               copy.sizes_for(bytes).largest_task),
        way_(copy.way),
        host_(std::move(host)),
        window_(std::move(window)) {
    // A gate costs the link about as much as moving a megabyte, so DMAs are as large as still lets
    // the CPU and the link overlap.
    smallest_dma_ = tasks_.tasks_in(copy.limits.smallest_dma);
    largest_dma_ = std::max(tasks_.count() / 8, smallest_dma_);
    if (tasks_.slots() < tasks_.count()) {
      largest_dma_ = std::min(largest_dma_, divide_up<std::size_t>(tasks_.slots(), 4));
    }
  }

  [[nodiscard]] std::size_t task_count() const noexcept { return tasks_.count(); }

  void enqueue(const feeder_job& job, const device_packer& device, backend& gpu,
               cudaStream_t stream) const {
    const std::size_t scratch_bytes = std::min(largest_dma_, tasks_.count()) * tasks_.task_bytes();
    const ordered_scratch scratch(device.uses_dma_only() ? 0 : scratch_bytes, gpu, stream);
    for (std::size_t first = 0, end = 0; first < tasks_.count(); first = end) {
      end = first + dma_tasks_from(first);
      // An upload needs its slots packed, and a download needs their last contents unpacked.
      const std::size_t needed = way_ == direction::up ? end : end - std::min(end, tasks_.slots());
      gpu.store_and_wait(job.dma_has_moved(first),
                         needed == 0 ? counter_value() : job.cpu_has_finished(needed), stream);
      enqueue_range(way_, device, tasks_.bytes_of(first, end - first), tasks_.slot_of(first),
                    scratch.data(), gpu, stream);
    }
    if (way_ == direction::down) {
      gpu.store_and_wait(job.dma_has_moved(tasks_.count()), job.cpu_has_finished(tasks_.count()),
                         stream);
    }
    gpu.store_and_wait(job.stream_has_left(), {}, stream);
  }

  void feed(const feeder_job& job) {
    host_.first();
    worker_pool::shared_job shared = tasks_.share();
    backoff wait;
    for (std::size_t done = 0; done < tasks_.count();) {
      tasks_.release(shared, job.count_dma_done(), largest_dma_);
      if (shared.work()) {
        wait.reset();
      } else {
        wait.pause();
      }
      if (const std::size_t now = tasks_.count_done(); std::exchange(done, now) != now) {
        job.cpu_has_finished(now).store();
        wait.reset();
      }
    }
  }

 private:
  [[nodiscard]] std::size_t dma_tasks_from(std::size_t first) const noexcept {
    const std::size_t left = tasks_.count() - first;
    const std::size_t slot = first % tasks_.slots();
    // The link idles until an upload's first DMA, and after a download's last, so those are small.
    const std::size_t ramp = std::max(way_ == direction::up ? first : left / 2, smallest_dma_);
    return std::min({ramp, left, largest_dma_ - slot % largest_dma_, tasks_.slots() - slot});
  }

  slot_tasks tasks_;
  direction way_;
  host_work host_;
  std::shared_ptr<staging_window> window_;
  /// These two count tasks.
  std::size_t smallest_dma_;
  std::size_t largest_dma_;
};

}  // namespace

std::shared_ptr<feeder_job> start_gated(direction way, host_work host, const device_packer& packer,
                                        std::ptrdiff_t bytes, int device, stream_order& order,
                                        const tuning& limits) {
  backend& gpu = order.gpu();
  std::optional<feeder_lease> lease = feeder_lease::take(order.stream_id(), gpu);
  if (!lease || (!packer.uses_dma_only() && !gpu.properties(device).has_pools)) {
    return nullptr;
  }
  const staged_copy copy{way, *host.packer, workers_for(device, gpu), limits};
  // A window that fits a small cache would fill the stream's queue with small DMAs.
  const std::ptrdiff_t wanted =
      std::min(round_up(bytes, limits.largest_task),
               way == direction::up ? limits.upload_window : limits.download_window);
  std::shared_ptr<staging_window> window =
      lease->window(static_cast<std::size_t>(wanted), copy.sizes_for(bytes).warm, gpu);
  const std::ptrdiff_t usable =
      window == nullptr ? 0 : std::min(wanted, static_cast<std::ptrdiff_t>(window->size()));
  if (usable < std::min(wanted - wanted / 4, limits.smallest_async_window)) {
    return nullptr;
  }
  const auto step = std::make_shared<gated_transfer>(
      copy, std::move(host), bytes, std::move(window), static_cast<std::size_t>(usable));
  return post_and_enqueue(
      *lease, step->task_count(), [step](const feeder_job& job) { step->feed(job); },
      [&](const feeder_job& job, cudaStream_t stream) { step->enqueue(job, packer, gpu, stream); },
      device, order);
}

std::shared_ptr<feeder_job> start_on_host(std::function<void()> work, int device,
                                          stream_order& order) {
  backend& gpu = order.gpu();
  std::optional<feeder_lease> lease = feeder_lease::take(order.stream_id(), gpu);
  if (!lease) {
    return nullptr;
  }
  return post_and_enqueue(
      *lease, 1, [work = std::move(work)](const feeder_job& /*job*/) { work(); },
      [&](const feeder_job& job, cudaStream_t stream) {
        gpu.store_and_wait(job.dma_has_moved(0), job.cpu_has_finished(1), stream);
        gpu.store_and_wait(job.stream_has_left(), {}, stream);
      },
      device, order);
}

}  // namespace ferry::detail
