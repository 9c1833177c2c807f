// Calls that race with a library constructor, a thread's cancellation or another thread's
// unpinning.
#include "guests/blocking_call.hpp"
#include "guests/driver_calls.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <chrono>
#include <thread>

namespace guest {
namespace {

std::function<void()> constructor;

}  // namespace

extern "C" void while_loading() { constructor(); }

void copy_in_a_constructor() {
  const bytes sent = random_bytes(2 * mib);
  const CUdeviceptr ours = allocate(mib);
  const CUdeviceptr theirs = allocate(mib);
  // This invalid copy makes `ferry run` load its engine, but is refused before any worker starts.
  note("past the allocation", cuMemcpyHtoD(ours, sent.data(), sent.size()));
  std::jthread other;
  constructor = [&] {
    // The other thread starts the engine, and may block on the loader's lock, which this one holds.
    other = start_blocking_call([&] { must(cuMemcpyHtoD(theirs, sent.data(), mib)); });
    must(cuMemcpyHtoD(ours, sent.data(), mib));
  };
  expect(dlopen("$ORIGIN/libplug_in.so", RTLD_NOW) != nullptr, "the plug-in loads");
}

void copy_while_cancelled() {
  const bytes sent = random_bytes(2 * mib);
  const CUdeviceptr gpu = allocate(sent.size());
  bool went_on = false;
  in_this_context([&] {
    pthread_cancel(pthread_self());
    must(cuMemcpyHtoD(gpu, sent.data(), sent.size()));
    pthread_testcancel();
    went_on = true;
  });
  expect(!went_on, "a cancelled thread ends");
}

void hand_over_a_pinned_block() {
  bytes block(64 * mib);
  const CUdeviceptr gpu = allocate(mib);
  must(cuMemHostRegister(block.data(), block.size(), 0));
  must(cuMemcpyHtoD(gpu, block.data(), mib));
  {
    const std::jthread first_owner =
        in_this_context([&] { must(cuMemHostUnregister(block.data())); });
    // Registering fails until the other thread has unregistered the block.
    while (cuMemHostRegister(block.data(), block.size(), 0) != CUDA_SUCCESS) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  note("a release that fails", cuMemFreeHost(block.data()));
  must(cuMemcpyHtoD(gpu, block.data(), mib));
  must(cuMemHostUnregister(block.data()));
}

}  // namespace guest
