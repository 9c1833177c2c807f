#include "backend/backend.hpp"

#include "backend/cuda/cuda_backend.hpp"
#include "backend/host/host_backend.hpp"
#include "system/process.hpp"

#include <ferry/error.hpp>

#include <atomic>

namespace ferry::detail {
namespace {

std::atomic<bool> may_fall_back = false;
std::atomic<bool> started = false;

backend* create() {
  const std::optional<backend_kind> asked = current_settings().backend;
  if (asked == backend_kind::host) {
    return new host_backend();
  }
  try {
    return make_cuda_backend().release();
  } catch (const no_device&) {
    if (asked || !may_fall_back) {
      throw;
    }
    return new host_backend();
  }
}

}  // namespace

backend& active_backend() {
  if (in_forked_child()) {
    throw error(
        "ferry: this process was forked after ferry started, and CUDA does not survive a fork; "
        "start the child with exec or spawn, or fork first");
  }
  // Never destroyed: no CUDA call may come from a static destructor.
  static backend* const active = [] {
    backend* created = create();
    watch_process();
    started = true;
    return created;
  }();
  return *active;
}

bool backend_started() noexcept { return started; }

void allow_host_fallback() noexcept { may_fall_back = true; }

}  // namespace ferry::detail
