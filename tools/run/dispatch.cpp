#include "run/dispatch.hpp"

#include "driver/loaded_driver.hpp"
#include "driver/uncancellable.hpp"
#include "run/protocol.hpp"
#include "run/stream_lock.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace ferry::tools {
namespace {

using detail::memory_kind;

__attribute__((tls_model("initial-exec"))) thread_local bool inside = false;

std::atomic<const engine_calls*> engine = nullptr;
std::atomic<bool> may_load = true;
run_stats* shared_stats = nullptr;

/// Several threads may load the engine at once. They do not wait for each other, because a waiting
/// thread could be in a library's constructor and so hold the dynamic loader's lock.
void load_engine() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_engine), &self);
  const char* slash = std::strrchr(self.dli_fname, '/');
  const int folder_length = slash == nullptr ? 0 : static_cast<int>(slash + 1 - self.dli_fname);
  std::array<char, PATH_MAX> path{};
  static_cast<void>(std::snprintf(path.data(), path.size(), "%.*s%s", folder_length, self.dli_fname,
                                  engine_library));
  // A forked child inherits the engine's locks but not its threads, so it must not use the engine.
  pthread_atfork(nullptr, nullptr, [] {
    engine = nullptr;
    may_load = false;
    abandon_stream_locks();
  });
  if (void* library = dlopen(path.data(), RTLD_NOW | RTLD_LOCAL)) {
    engine = static_cast<const engine_calls*>(dlsym(library, "ferry_run_engine"));
  }
  dlerror();
  may_load = false;
}

void map_stats() {
  const uncancellable whole;
  const char* path = std::getenv(stats_variable);
  if (const int file = path == nullptr ? -1 : open(path, O_RDWR | O_CLOEXEC); file >= 0) {
    void* mapping = mmap(nullptr, sizeof(run_stats), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    shared_stats = mapping == MAP_FAILED ? nullptr : static_cast<run_stats*>(mapping);
    close(file);
  }
}

void count(outcome result, std::size_t bytes) {
  static pthread_once_t mapped = PTHREAD_ONCE_INIT;
  pthread_once(&mapped, map_stats);
  if (shared_stats != nullptr) {
    run_stats::counts& counts = shared_stats->of[static_cast<std::size_t>(result)];
    counts.calls.fetch_add(1, std::memory_order_relaxed);
    counts.bytes.fetch_add(bytes, std::memory_order_relaxed);
  }
}

outcome try_engine(const copy_call& call, bool up) {
  if (may_load) {
    load_engine();
  }
  const engine_calls* calls = engine;
  if (calls == nullptr) {
    return outcome::no_engine;
  }
  if (const std::optional<outcome> refusal = calls->refuse(call, up)) {
    return *refusal;
  }
  const exclusive_stream_lock lock(call.stream, !may_be_queued(call, up));
  return lock.granted() ? calls->copy(call, up) : outcome::other_call;
}

outcome try_large(const copy_call& call) {
  if (!call.plain || call.src.data == nullptr || call.dst.data == nullptr) {
    return outcome::unusual;
  }
  const std::optional<detail::pointer_info> src = locate_in_driver(call.src.data);
  const std::optional<detail::pointer_info> dst = locate_in_driver(call.dst.data);
  if (!src || !dst) {
    return outcome::failed;
  }
  if (src->kind == memory_kind::managed || dst->kind == memory_kind::managed) {
    return outcome::managed;
  }
  const bool up = dst->kind == memory_kind::device;
  if (up == (src->kind == memory_kind::device)) {
    return outcome::same_side;
  }
  if ((up ? src->kind : dst->kind) == memory_kind::pinned) {
    return outcome::pinned;
  }
  if ((up ? call.src : call.dst).type == CU_MEMORYTYPE_DEVICE ||
      (up ? call.dst : call.src).type == CU_MEMORYTYPE_HOST) {
    return outcome::unusual;
  }
  if (!up && call.bytes() < smallest_accelerated_download) {
    return outcome::small;
  }
  return try_engine(call, up);
}

}  // namespace

bool try_to_accelerate(const copy_call& call) noexcept {
  if (inside) {
    return false;
  }
  const int program_errno = errno;
  outcome result = outcome::small;
  if (call.bytes() >= smallest_accelerated) {
    const uncancellable whole;
    inside = true;
    result = try_large(call);
    inside = false;
  }
  count(result, call.bytes());
  errno = program_errno;
  return result == outcome::accelerated_up || result == outcome::accelerated_down;
}

std::uint64_t engine_id_of(CUcontext context) noexcept {
  const engine_calls* calls = engine;
  return calls == nullptr ? 0 : calls->id_of(context);
}

void forget_context(std::uint64_t id) noexcept { engine.load()->forget(id); }

bool inside_ferry() noexcept { return inside; }

}  // namespace ferry::tools
