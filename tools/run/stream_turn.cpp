#include "run/stream_turn.hpp"

#include "driver/loaded_driver.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace ferry::tools {
namespace {

/// Another library may lead from one of ferry's hooks into a second.
__attribute__((tls_model("initial-exec"))) thread_local bool has_turn = false;

/// Calls get in line while this is not 0: during a copy, and for good once one has met a call.
std::atomic<unsigned> reasons_for_line = 0;
std::atomic_flag line_is_permanent;
/// Calls under way that began without a line. Their streams are unknown. One whose thread is
/// cancelled counts for ever, which leaves all later copies to the driver.
std::atomic<unsigned> counted_calls = 0;

pthread_mutex_t line_mutex = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t line_moved = PTHREAD_COND_INITIALIZER;
call_in_line* newest = nullptr;

class line_lock {
 public:
  line_lock() noexcept { pthread_mutex_lock(&line_mutex); }
  line_lock(const line_lock&) = delete;
  line_lock& operator=(const line_lock&) = delete;
  ~line_lock() { pthread_mutex_unlock(&line_mutex); }
};

/// One of the driver's entries that answer a question about a stream.
template <class Answer>
struct stream_query {
  const char* symbol;
  std::atomic<void*> entry = nullptr;

  bool operator()(CUstream stream, Answer& answer) noexcept {
    const auto ask = reinterpret_cast<CUresult (*)(CUstream, Answer*)>(
        remembered(entry, [this] { return find_in_driver(symbol); }));
    return ask != nullptr && ask(stream, &answer) == CUDA_SUCCESS;
  }
};

// A copy asks all three before there is a line, so no call in one needs the loader's lock for them.
constinit stream_query<CUstreamCaptureStatus> ask_capture{"cuStreamIsCapturing"};
constinit stream_query<CUcontext> ask_context{"cuStreamGetCtx"};
constinit stream_query<unsigned> ask_flags{"cuStreamGetFlags"};

/// False if the driver will not say, and the call is then ordered by its handle alone.
bool place(call_in_line& call, CUstream stream) noexcept {
  call.stream = stream;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  CUcontext context = nullptr;
  unsigned flags = 0;
  // The other two questions would spoil a capture.
  if (!ask_capture(stream, capture) || capture != CU_STREAM_CAPTURE_STATUS_NONE ||
      !ask_context(stream, context) || !ask_flags(stream, flags)) {
    return false;
  }
  call.context = (flags & CU_STREAM_NON_BLOCKING) == 0 ? context : nullptr;
  return true;
}

bool are_ordered(const call_in_line& one, const call_in_line& other) noexcept {
  if (one.stream == CU_STREAM_LEGACY || other.stream == CU_STREAM_LEGACY) {
    return one.context != nullptr && one.context == other.context;
  }
  return one.stream == other.stream && one.stream != CU_STREAM_PER_THREAD;
}

/// Needs the lock.
bool must_wait(const call_in_line& call) noexcept {
  for (const call_in_line* ahead = call.older; ahead != nullptr; ahead = ahead->older) {
    if ((call.exclusive || ahead->exclusive) && are_ordered(call, *ahead)) {
      return true;
    }
  }
  return false;
}

void join_line(call_in_line& call, bool wait) noexcept {
  const line_lock lock;
  call.older = newest;
  newest = &call;
  while (wait && must_wait(call)) {
    pthread_cond_wait(&line_moved, &line_mutex);
  }
}

void leave_line(const call_in_line& call) noexcept {
  const line_lock lock;
  call_in_line** link = &newest;
  while (*link != &call) {
    link = &(*link)->older;
  }
  *link = call.older;
  pthread_cond_broadcast(&line_moved);
}

/// Waits a millisecond or two, which is enough for any call that is not itself waiting.
bool soon(const auto& holds) noexcept {
  constexpr int looks = 20;
  constexpr useconds_t pause = 50;
  for (int look = 0; look < looks; ++look) {
    if (holds()) {
      return true;
    }
    usleep(pause);
  }
  return false;
}

/// Such a call may last as long as it likes, so only the first copy to meet one waits. All later
/// calls get in line, where a copy can tell whether they matter to it.
bool counted_calls_end() noexcept {
  if (counted_calls == 0) {
    return true;
  }
  if (line_is_permanent.test_and_set()) {
    return false;
  }
  ++reasons_for_line;
  return soon([] { return counted_calls == 0; });
}

}  // namespace

shared_turn::shared_turn(CUstream stream) noexcept {
  if (has_turn) {
    return;
  }
  has_turn = true;
  // A copy writes these two in the other order, so one of the threads sees the other.
  if (reasons_for_line == 0) {
    ++counted_calls;
    if (reasons_for_line == 0) {
      way_ = way::counted;
      return;
    }
    --counted_calls;
  }
  const int program_errno = errno;
  way_ = way::in_line;
  while_in_line_.emplace();
  place(call_, stream);
  join_line(call_, true);
  errno = program_errno;
}

shared_turn::~shared_turn() {
  if (way_ == way::nested) {
    return;
  }
  has_turn = false;
  if (way_ == way::counted) {
    --counted_calls;
  } else {
    leave_line(call_);
  }
}

exclusive_turn::exclusive_turn(CUstream stream, bool patient) noexcept {
  if (has_turn || !place(call_, stream)) {
    return;
  }
  ++reasons_for_line;
  if (!counted_calls_end()) {
    --reasons_for_line;
    return;
  }
  has_turn = call_.exclusive = true;
  join_line(call_, patient);
  granted_ = patient || soon([this] {
               const line_lock lock;
               return !must_wait(call_);
             });
}

exclusive_turn::~exclusive_turn() {
  if (call_.exclusive) {
    leave_line(call_);
    --reasons_for_line;
    has_turn = false;
  }
}

void abandon_turns() noexcept { reasons_for_line = 0; }

}  // namespace ferry::tools
