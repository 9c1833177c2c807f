// The library that CUDA loads into a traced process. It passes CUPTI's reports to a recorder.
#include "driver/uncancellable.hpp"
#include "system/descriptor.hpp"
#include "trace/cupti_library.hpp"
#include "trace/recorder.hpp"

#include <cupti.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/statvfs.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <stdexcept>

namespace ferry::tools {
namespace {

void* cupti = nullptr;
/// Null in a forked child. Never destroyed, since CUDA calls come until the very end.
std::atomic<recorder*> active = nullptr;
decltype(&cuptiGetTimestamp) get_timestamp = nullptr;
decltype(&cuptiActivityGetNextRecord) next_record = nullptr;

template <class Function>
Function* cupti_entry(const char* name) {
  void* found = dlsym(cupti, name);
  if (found == nullptr) {
    throw std::runtime_error(std::string("its CUPTI lacks ") + name);
  }
  return reinterpret_cast<Function*>(found);
}

#define FERRY_CUPTI(name) cupti_entry<decltype(name)>(#name)

/// Nothing may be thrown into the driver, and a call that cannot be recorded is still made.
template <class Work>
void record(Work&& work) noexcept {
  const uncancellable whole;
  try {
    if (recorder* all = active.load()) {
      work(*all);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

std::uint64_t now() {
  std::uint64_t nanoseconds = 0;
  get_timestamp(&nanoseconds);
  return nanoseconds;
}

/// One callback, at the start or at the end of a driver call.
class call_report {
 public:
  call_report(recorder& all, const CUpti_CallbackData& data) : all_(all), data_(data) {}

  void copy(const copy_call& call) {
    if (starting()) {
      start(all_.before_copy(call, data_.correlationId));
    } else if (succeeded() && started.group) {
      all_.copied(*started.group, call.bytes(), {started.time, now()});
    }
  }

  /// `address` is read only after a success.
  void allocation(recording::call kind, const auto* address, std::size_t bytes) {
    if (starting()) {
      start(all_.before_allocation(kind, bytes));
    } else if (succeeded() && started.group) {
      all_.allocated(*started.group, address_of(*address), bytes, {started.time, now()});
    }
  }

  void release(const std::byte* data) {
    if (starting()) {
      leaving = all_.before_release(data);
      start({});
    } else if (leaving && succeeded()) {
      all_.released(*leaving, {started.time, now()});
    } else if (leaving) {
      all_.not_released(data, *leaving);
    }
  }

 private:
  struct beginning {
    std::optional<std::uint16_t> group;
    std::uint64_t time;
  };
  static thread_local inline beginning started;
  static thread_local inline std::optional<recorder::block> leaving;

  static void start(std::optional<std::uint16_t> group) { started = {group, now()}; }
  [[nodiscard]] bool starting() const { return data_.callbackSite == CUPTI_API_ENTER; }
  [[nodiscard]] bool succeeded() const {
    return *static_cast<const CUresult*>(data_.functionReturnValue) == CUDA_SUCCESS;
  }

  recorder& all_;
  const CUpti_CallbackData& data_;
};

struct watched_call {
  CUpti_CallbackId id;
  void (*report)(call_report& report, const void* parameters);
};

#define FERRY_WATCH(symbol, action)                                            \
  watched_call {                                                               \
    CUPTI_DRIVER_TRACE_CBID_##symbol,                                          \
        []([[maybe_unused]] call_report& report, const void* parameters) {     \
          const auto& call = *static_cast<const symbol##_params*>(parameters); \
          action;                                                              \
        }                                                                      \
  }

#define FERRY_WATCH_COPY(symbol, ...)                                                   \
  watched_call {                                                                        \
    CUPTI_DRIVER_TRACE_CBID_##symbol, [](call_report& report, const void* parameters) { \
      const auto& [__VA_ARGS__] = *static_cast<const symbol##_params*>(parameters);     \
      report.copy(describe(__VA_ARGS__));                                               \
    }                                                                                   \
  }

#define FERRY_WATCH_COPIES(name, version, suffix, parameters, ...) \
  FERRY_WATCH_COPY(name##version, __VA_ARGS__),                    \
      FERRY_WATCH_COPY(name##version##suffix, __VA_ARGS__),

constexpr auto pin = recording::call::pin;
constexpr auto allocate = recording::call::allocate;

constexpr std::array watched_calls{
    FERRY_WATCH(cuMemAlloc_v2, report.allocation(allocate, call.dptr, call.bytesize)),
    FERRY_WATCH(cuMemAllocPitch_v2,
                report.allocation(allocate, call.dptr, call.WidthInBytes* call.Height)),
    FERRY_WATCH(cuMemFree_v2, report.release(address_of(call.dptr))),
    FERRY_WATCH(cuMemHostAlloc, report.allocation(pin, call.pp, call.bytesize)),
    FERRY_WATCH(cuMemAllocHost_v2, report.allocation(pin, call.pp, call.bytesize)),
    FERRY_WATCH(cuMemHostRegister_v2, report.allocation(pin, &call.p, call.bytesize)),
    FERRY_WATCH(cuMemFreeHost, report.release(address_of(call.p))),
    FERRY_WATCH(cuMemHostUnregister, report.release(address_of(call.p))),
    FERRY_WATCH(cuMemHostGetDevicePointer_v2,
                record([&](recorder& all) { all.used(address_of(call.p)); })),
    FERRY_FOR_EACH_COPY_CALL(FERRY_WATCH_COPIES)};

void on_call(void* /*user*/, CUpti_CallbackDomain /*domain*/, CUpti_CallbackId id,
             const void* data) {
  record([&](recorder& all) {
    const auto& details = *static_cast<const CUpti_CallbackData*>(data);
    call_report report(all, details);
    for (const watched_call& each : watched_calls) {
      if (each.id == id) {
        each.report(report, details.functionParams);
      }
    }
  });
}

void lend_buffer(std::uint8_t** buffer, std::size_t* bytes, std::size_t* max_records) {
  // Small, since a process that is killed loses the records of its last one.
  constexpr std::size_t buffer_bytes = 32768;
  *buffer = static_cast<std::uint8_t*>(std::malloc(buffer_bytes));
  *bytes = *buffer == nullptr ? 0 : buffer_bytes;
  *max_records = 0;
}

recording::direction direction_of(unsigned copy_kind) {
  switch (copy_kind) {
    case CUPTI_ACTIVITY_MEMCPY_KIND_HTOD:
    case CUPTI_ACTIVITY_MEMCPY_KIND_HTOA: return recording::direction::up;
    case CUPTI_ACTIVITY_MEMCPY_KIND_DTOH:
    case CUPTI_ACTIVITY_MEMCPY_KIND_ATOH: return recording::direction::down;
    case CUPTI_ACTIVITY_MEMCPY_KIND_HTOH: return recording::direction::host;
    default: return recording::direction::device;
  }
}

void take_buffer(CUcontext /*context*/, std::uint32_t /*stream*/, std::uint8_t* buffer,
                 std::size_t /*capacity*/, std::size_t bytes) {
  record([&](recorder& all) {
    for (CUpti_Activity* each = nullptr; next_record(buffer, bytes, &each) == CUPTI_SUCCESS;) {
      // Later versions of the record only add fields at its end.
      const auto* copy = reinterpret_cast<const CUpti_ActivityMemcpy5*>(each);
      if (each->kind == CUPTI_ACTIVITY_KIND_MEMCPY && copy->end > copy->start) {
        all.ran_on_gpu(copy->correlationId,
                       {copy->start, copy->end, copy->bytes, copy->streamId, 0,
                        recording::event::kind::gpu_copy, direction_of(copy->copyKind)});
      }
    }
  });
  std::free(buffer);
}

void require(CUptiResult status) {
  if (status == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) {
    throw std::runtime_error("another profiler or debugger is attached, and CUPTI serves only one");
  }
  if (status != CUPTI_SUCCESS) {
    const char* name = "an unknown error";
    FERRY_CUPTI(cuptiGetResultString)(status, &name);
    throw std::runtime_error(std::string("CUPTI reported ") + name);
  }
}

void subscribe(recording& into) {
  cupti = open_cupti(std::getenv(cupti_variable));
  if (cupti == nullptr) {
    throw std::runtime_error("it cannot load CUPTI; put " + cupti_name() + " on LD_LIBRARY_PATH");
  }
  get_timestamp = FERRY_CUPTI(cuptiGetTimestamp);
  next_record = FERRY_CUPTI(cuptiActivityGetNextRecord);
  CUpti_SubscriberHandle subscriber = nullptr;
  require(FERRY_CUPTI(cuptiSubscribe)(&subscriber, on_call, nullptr));
  active = new recorder(into);
  pthread_atfork(nullptr, nullptr, [] { active = nullptr; });
  for (const watched_call& each : watched_calls) {
    require(FERRY_CUPTI(cuptiEnableCallback)(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, each.id));
  }
  require(FERRY_CUPTI(cuptiActivityRegisterCallbacks)(lend_buffer, take_buffer));
  require(FERRY_CUPTI(cuptiActivityEnable)(CUPTI_ACTIVITY_KIND_MEMCPY));
  static_cast<void>(std::atexit([] {
    record([](recorder& /*all*/) {
      FERRY_CUPTI(cuptiActivityFlushAll)(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    });
  }));
}

/// Allocates the file's disk blocks now: a store into a mapped file on a full disk would kill the
/// program with SIGBUS. Some space is left free for the program's own files.
bool reserve(int file, std::size_t bytes) {
  constexpr std::size_t left_free = std::size_t{32} << 20U;
  struct statvfs disk{};
  return fstatvfs(file, &disk) == 0 && disk.f_bavail * disk.f_frsize > bytes + left_free &&
         posix_fallocate(file, 0, static_cast<off_t>(bytes)) == 0 &&
         ftruncate(file, sizeof(recording)) == 0;
}

recording* map_recording(bool with_timeline) {
  const char* folder = std::getenv(recording_variable);
  if (folder == nullptr) {
    return nullptr;
  }
  std::string path = std::string(folder) + "/XXXXXX";
  const detail::descriptor file(mkostemp(path.data(), O_CLOEXEC));
  if (!file ||
      !reserve(file.get(), with_timeline ? sizeof(recording) : offsetof(recording, events.items))) {
    return nullptr;
  }
  void* mapping =
      mmap(nullptr, sizeof(recording), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  return mapping == MAP_FAILED ? nullptr : static_cast<recording*>(mapping);
}

void start_tracing() {
  const bool with_timeline = std::getenv(timeline_variable) != nullptr;
  recording* into = map_recording(with_timeline);
  if (into == nullptr) {
    return;
  }
  into->has_timeline = with_timeline;
  into->process = getpid();
  into->program = text_of(program_invocation_short_name);
  try {
    subscribe(*into);
  } catch (const std::exception& failure) {
    into->problem = text_of(failure.what());
  }
}

}  // namespace
}  // namespace ferry::tools

// NOLINTNEXTLINE(readability-identifier-naming): the name that CUDA calls
extern "C" __attribute__((visibility("default"))) int InitializeInjection() {
  static std::once_flag started;
  std::call_once(started, ferry::tools::start_tracing);
  return 1;
}
