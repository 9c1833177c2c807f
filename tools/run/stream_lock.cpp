#include "run/stream_lock.hpp"

#include "driver/loaded_driver.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace ferry::tools {
namespace {

/// Makes the locks re-entrant: another interposer may call from one of ferry's hooks into a second.
__attribute__((tls_model("initial-exec"))) thread_local bool holds_lock = false;

/// Calls join the queue while this is not 0. Each running copy adds one, and one more is added for
/// good once a copy has found a fast-path call in progress.
std::atomic<unsigned> queue_users = 0;
std::atomic_flag queue_is_permanent;
/// The number of calls in progress that skipped the queue, so that their streams are unknown. A
/// call whose thread is cancelled stays counted, which leaves all later copies to the driver.
std::atomic<unsigned> fast_path_calls = 0;

pthread_mutex_t queue_mutex = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t queue_changed = PTHREAD_COND_INITIALIZER;
lock_request* newest = nullptr;

class queue_guard {
 public:
  queue_guard() noexcept { pthread_mutex_lock(&queue_mutex); }
  queue_guard(const queue_guard&) = delete;
  queue_guard& operator=(const queue_guard&) = delete;
  ~queue_guard() { pthread_mutex_unlock(&queue_mutex); }
};

/// A driver function that returns one property of a stream, looked up on first use.
template <class Answer>
struct stream_query {
  const char* symbol;
  std::atomic<void*> entry = nullptr;

  bool operator()(CUstream stream, Answer& answer) noexcept {
    const auto ask = reinterpret_cast<CUresult (*)(CUstream, Answer*)>(
        cached_symbol(entry, [this] { return find_in_driver(symbol); }));
    return ask != nullptr && ask(stream, &answer) == CUDA_SUCCESS;
  }
};

// A copy makes all three queries before it turns the queue on. A queued call therefore finds them
// looked up already, and never needs the dynamic loader's lock.
constinit stream_query<CUstreamCaptureStatus> ask_capture{"cuStreamIsCapturing"};
constinit stream_query<CUcontext> ask_context{"cuStreamGetCtx"};
constinit stream_query<unsigned> ask_flags{"cuStreamGetFlags"};

/// Records the stream of `call`, and the context whose legacy stream orders it. Returns false if
/// the driver cannot be asked, and the call is then ordered by its stream handle alone.
bool identify_stream(lock_request& call, CUstream stream) noexcept {
  call.stream = stream;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  CUcontext context = nullptr;
  unsigned flags = 0;
  // The other two queries would invalidate a capture, so this one comes first.
  if (!ask_capture(stream, capture) || capture != CU_STREAM_CAPTURE_STATUS_NONE ||
      !ask_context(stream, context) || !ask_flags(stream, flags)) {
    return false;
  }
  call.context = (flags & CU_STREAM_NON_BLOCKING) == 0 ? context : nullptr;
  return true;
}

bool are_ordered(const lock_request& one, const lock_request& other) noexcept {
  if (one.stream == CU_STREAM_LEGACY || other.stream == CU_STREAM_LEGACY) {
    return one.context != nullptr && one.context == other.context;
  }
  return one.stream == other.stream && one.stream != CU_STREAM_PER_THREAD;
}

/// Whether an earlier request in the queue conflicts with `call`. The caller holds `queue_mutex`.
bool must_wait(const lock_request& call) noexcept {
  for (const lock_request* ahead = call.older; ahead != nullptr; ahead = ahead->older) {
    if ((call.exclusive || ahead->exclusive) && are_ordered(call, *ahead)) {
      return true;
    }
  }
  return false;
}

void join_queue(lock_request& call, bool wait) noexcept {
  const queue_guard lock;
  call.older = newest;
  newest = &call;
  while (wait && must_wait(call)) {
    pthread_cond_wait(&queue_changed, &queue_mutex);
  }
}

void leave_queue(const lock_request& call) noexcept {
  const queue_guard lock;
  lock_request** link = &newest;
  while (*link != &call) {
    link = &(*link)->older;
  }
  *link = call.older;
  pthread_cond_broadcast(&queue_changed);
}

/// Polls `holds` for a millisecond or two, which outlasts any driver call that is not blocked.
bool poll_briefly(const auto& holds) noexcept {
  constexpr int polls = 20;
  constexpr useconds_t pause = 50;
  for (int attempt = 0; attempt < polls; ++attempt) {
    if (holds()) {
      return true;
    }
    usleep(pause);
  }
  return false;
}

/// Returns whether no fast-path call is in progress. Such a call may block indefinitely, so only
/// the first copy that finds one waits, and briefly. It also turns the queue on for good, so that
/// later copies can see which stream each call uses.
bool fast_path_calls_end() noexcept {
  if (fast_path_calls == 0) {
    return true;
  }
  if (queue_is_permanent.test_and_set()) {
    return false;
  }
  ++queue_users;
  return poll_briefly([] { return fast_path_calls == 0; });
}

}  // namespace

shared_stream_lock::shared_stream_lock(CUstream stream) noexcept {
  if (holds_lock) {
    return;
  }
  holds_lock = true;
  // A copy writes `queue_users` and then reads `fast_path_calls`. This thread does the reverse, so
  // at least one of the two sees the other.
  if (queue_users == 0) {
    ++fast_path_calls;
    if (queue_users == 0) {
      mode_ = mode::fast_path;
      return;
    }
    --fast_path_calls;
  }
  const int program_errno = errno;
  mode_ = mode::queued;
  while_queued_.emplace();
  identify_stream(call_, stream);
  join_queue(call_, true);
  errno = program_errno;
}

shared_stream_lock::~shared_stream_lock() {
  if (mode_ == mode::nested) {
    return;
  }
  holds_lock = false;
  if (mode_ == mode::fast_path) {
    --fast_path_calls;
  } else {
    leave_queue(call_);
  }
}

exclusive_stream_lock::exclusive_stream_lock(CUstream stream, bool may_block) noexcept {
  if (holds_lock || !identify_stream(call_, stream)) {
    return;
  }
  ++queue_users;
  if (!fast_path_calls_end()) {
    --queue_users;
    return;
  }
  holds_lock = call_.exclusive = true;
  join_queue(call_, may_block);
  granted_ = may_block || poll_briefly([this] {
               const queue_guard lock;
               return !must_wait(call_);
             });
}

exclusive_stream_lock::~exclusive_stream_lock() {
  if (call_.exclusive) {
    leave_queue(call_);
    --queue_users;
    holds_lock = false;
  }
}

void abandon_stream_locks() noexcept { queue_users = 0; }

}  // namespace ferry::tools
