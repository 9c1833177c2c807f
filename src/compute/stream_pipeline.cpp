#include "compute/stream_pipeline.hpp"

#include "engine/copy.hpp"
#include "system/progress_hook.hpp"

namespace ferry::detail {

stream_pipeline::~stream_pipeline() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  if (downloader_.joinable()) {
    downloader_.join();
  }
  for (cudaStream_t each : {up_.get(), compute_.get(), down_.get()}) {
    ignore_errors([&] { gpu_.synchronize(each); });
  }
}

std::byte* stream_pipeline::buffer(std::ptrdiff_t bytes) {
  // The other streams wait for this one before they touch anything.
  buffers_.push_back(
      allocate(memory_kind::device, static_cast<std::size_t>(bytes), {.stream = up_.get()}));
  return static_cast<std::byte*>(buffers_.back()->data);
}

void stream_pipeline::upload(const move& copy, const owned_event& last_reader) {
  gpu_.wait(up_.get(), last_reader.get());
  start_copy({copy.first}, {copy.second}, up_.get());
}

cudaStream_t stream_pipeline::after_uploads() {
  gpu_.record(uploaded_.get(), up_.get());
  gpu_.wait(compute_.get(), uploaded_.get());
  return compute_.get();
}

void stream_pipeline::after_compute(const owned_event& mark) {
  gpu_.record(mark.get(), compute_.get());
}

std::size_t stream_pipeline::download(std::vector<move> copies) {
  job next{record_event(compute_.get()), std::move(copies)};
  if (queued_ == 0) {
    ignore_errors([this] { downloader_ = std::thread([this] { serve(); }); });
  }
  if (!downloader_.joinable()) {
    run(next);
    return ended_ = ++queued_;
  }
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(next));
  changed_.notify_all();
  return ++queued_;
}

std::size_t stream_pipeline::wait_for_downloads(std::size_t count) {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, progress_hook::period,
                            [&] { return ended_ >= count || failure_ != nullptr; })) {
    lock.unlock();
    progress_hook::poll();
    lock.lock();
  }
  if (failure_ != nullptr) {
    std::rethrow_exception(failure_);
  }
  return ended_;
}

void stream_pipeline::finish() {
  wait_for_downloads(queued_);
  gpu_.synchronize(compute_.get());
}

void stream_pipeline::run(const job& next) {
  gpu_.wait(down_.get(), next.computed->get());
  for (const move& copy : next.copies) {
    start_copy({copy.first}, {copy.second}, down_.get());
  }
  gpu_.synchronize(down_.get());
}

void stream_pipeline::serve() noexcept {
  try {
    gpu_.set_device(down_.home().device());
    while (true) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return closing_ || !jobs_.empty(); });
      if (jobs_.empty()) {
        return;
      }
      const job next = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      run(next);
      lock.lock();
      ++ended_;
      changed_.notify_all();
    }
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    failure_ = std::current_exception();
    changed_.notify_all();
  }
}

}  // namespace ferry::detail
