// A libcuda.so.1 for machines without a GPU: the driver's calls over the host back end.
#include "backend/host/host_backend.hpp"
#include "driver/copy_call.hpp"
#include "guests/stand_in_profiler.hpp"

#include <ferry/error.hpp>

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <string>

struct CUctx_st {
  unsigned long long id;
  bool green = false;
};

namespace {

using ferry::detail::memory_kind;
using ferry::test::profiled;
using ferry::tools::address_of;
using ferry::tools::copy_call;

ferry::detail::host_backend* gpu = nullptr;
pid_t owner = 0;
std::atomic<unsigned long long> last_id = 0;
CUctx_st primary{};
thread_local CUcontext current = nullptr;
/// Every blocking stream has this address as its handle, and shares the legacy stream's queue.
char blocking_stream = 0;
std::atomic<bool> capture_is_invalidated = false;

/// The context in which each stream and block was made.
class owner_table {
 public:
  void set(const void* made, CUcontext context) {
    const std::scoped_lock lock(mutex_);
    contexts_[made] = context;
  }
  CUcontext of(const void* made) {
    const std::scoped_lock lock(mutex_);
    return contexts_[made];
  }

 private:
  std::mutex mutex_;
  std::map<const void*, CUcontext> contexts_;
};
auto* const made_in = new owner_table();

CUresult attempt(const std::function<void()>& work) {
  if (owner != getpid()) {
    return CUDA_ERROR_NOT_INITIALIZED;
  }
  if (current == nullptr) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  try {
    work();
    return CUDA_SUCCESS;
  } catch (const ferry::cuda_error& failure) {
    return static_cast<CUresult>(failure.code());
  } catch (const ferry::out_of_memory&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
}

/// The real driver does not pin memory, or create or destroy a stream or event, while any thread is
/// in a copy. This mutex imitates that.
std::shared_mutex copies;

CUresult between_copies(const std::function<void()>& work) {
  return attempt([&] {
    const std::scoped_lock lock(copies);
    work();
  });
}

bool is_blocking(CUstream stream) { return static_cast<void*>(stream) == &blocking_stream; }

/// Each thread has its own default stream, so that a copy that waits for the wrong one is caught.
cudaStream_t queue_of(CUstream stream, bool per_thread = false) {
  if (stream == CU_STREAM_PER_THREAD || (stream == nullptr && per_thread)) {
    thread_local cudaStream_t own = gpu->create_stream(false);
    return own;
  }
  return stream == nullptr || is_blocking(stream) ? cudaStreamLegacy : stream;
}

/// Like the real driver, refuses a query about a capturing stream and invalidates the capture.
CUresult ask_about(CUstream stream, const std::function<void()>& answer) {
  return attempt([&] {
    if (gpu->is_capturing(queue_of(stream))) {
      capture_is_invalidated = true;
      throw ferry::cuda_error(cudaErrorStreamCaptureUnsupported, "");
    }
    answer();
  });
}

bool is_a(const std::byte* data, memory_kind kind) { return gpu->locate(data).kind == kind; }

void copy(const copy_call& call, bool per_thread) {
  for (const auto& side : {call.src, call.dst}) {
    if (!call.plain || side.data == nullptr ||
        (side.type == CU_MEMORYTYPE_DEVICE && !is_a(side.data, memory_kind::device))) {
      throw ferry::cuda_error(cudaErrorInvalidValue, "");
    }
  }
  const std::shared_lock lock(copies);
  cudaStream_t stream = queue_of(call.stream, per_thread);
  const auto number = [](std::size_t value) { return static_cast<std::ptrdiff_t>(value); };
  ferry::detail::loop_nest rows{.run = number(call.width)};
  rows.push({number(call.rows), number(call.src.pitch), number(call.dst.pitch)});
  const bool queued_at_once = call.asynchronous && !is_a(call.dst.data, memory_kind::pageable);
  if (gpu->is_capturing(stream)) {
    return;
  }
  if (call.has_gaps()) {
    gpu->copy_rows({call.src.data, call.dst.data, number(call.bytes()), &rows}, stream);
  } else {
    gpu->copy(call.src.data, call.dst.data, call.bytes(), stream);
  }
  if (!queued_at_once) {
    gpu->synchronize(stream);
  }
}

template <class Address>
CUresult allocate(memory_kind kind, Address* data, std::size_t bytes, CUcontext context = current) {
  return attempt([=] {
    void* block = gpu->allocate(kind, bytes, {});
    made_in->set(block, context);
    *data = reinterpret_cast<Address>(block);
  });
}

void* own_symbol(const std::string& name) {
  static auto* const look_up =
      reinterpret_cast<void* (*)(void*, const char*)>(dlvsym(RTLD_DEFAULT, "dlsym", "GLIBC_2.34"));
  return look_up(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name.c_str());
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

#define FERRY_STAND_IN(symbol, per_thread, parameters, ...)                           \
  CUresult symbol parameters {                                                        \
    const symbol##_params arguments{__VA_ARGS__};                                     \
    return profiled(CUPTI_DRIVER_TRACE_CBID_##symbol, &arguments, [&] {               \
      return attempt([&] { copy(ferry::tools::describe(__VA_ARGS__), per_thread); }); \
    });                                                                               \
  }
#define FERRY_STAND_INS(name, version, suffix, parameters, ...) \
  FERRY_STAND_IN(name##version, false, parameters, __VA_ARGS__) \
  FERRY_STAND_IN(name##version##suffix, true, parameters, __VA_ARGS__)
FERRY_FOR_EACH_COPY_CALL(FERRY_STAND_INS)

CUresult cuInit(unsigned /*flags*/) {
  gpu = new ferry::detail::host_backend();
  owner = getpid();
  if (const char* injected = std::getenv("CUDA_INJECTION64_PATH")) {
    reinterpret_cast<int (*)()>(dlsym(dlopen(injected, RTLD_NOW), "InitializeInjection"))();
  }
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char* name, void** found, int /*version*/, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* /*result*/) {
  const bool per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  *found = nullptr;
  for (const std::string_view suffix : {"_v2_ptds", "_v2_ptsz", "_ptds", "_ptsz", "_v2", ""}) {
    if (*found == nullptr && (per_thread || suffix.size() <= 3)) {
      *found = own_symbol(name + std::string(suffix));
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return attempt([=] { *count = 1; });
}
CUresult cuDeviceGetPCIBusId(char* text, int /*length*/, CUdevice /*device*/) {
  return attempt([=] { *text = 0; });
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice /*device*/) {
  const bool lacks = which == CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES &&
                     std::getenv("STAND_IN_SHARES_PAGE_TABLES") == nullptr;
  return attempt([=] { *value = lacks ? 0 : INT_MAX; });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}
CUresult cuCtxCreate_v2(CUcontext* context, unsigned /*flags*/, CUdevice /*device*/) {
  return cuCtxSetCurrent(*context = new CUctx_st{++last_id});
}
// The context is never deleted, so that its handle is never used again.
CUresult cuCtxDestroy_v2(CUcontext /*context*/) {
  gpu->reset_device();
  return cuCtxSetCurrent(nullptr);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice /*device*/) {
  primary.id = primary.id == 0 ? ++last_id : primary.id;
  *context = &primary;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxReset_v2(CUdevice /*device*/) {
  gpu->reset_device();
  primary.id = 0;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* device) {
  return attempt([=] { *device = 0; });
}
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return attempt([=] { *id = context->id; });
}
CUresult cuCtxSynchronize() {
  return attempt([] { gpu->synchronize_device(); });
}

#if CUDA_VERSION >= 12040
CUresult cuDeviceGetDevResource(CUdevice /*device*/, CUdevResource* resource,
                                CUdevResourceType type) {
  return attempt([=] { resource->type = type; });
}
CUresult cuDevResourceGenerateDesc(CUdevResourceDesc* description, CUdevResource* resources,
                                   unsigned /*count*/) {
  return attempt([=] { *description = reinterpret_cast<CUdevResourceDesc>(resources); });
}
CUresult cuGreenCtxCreate(CUgreenCtx* green, CUdevResourceDesc /*description*/, CUdevice /*device*/,
                          unsigned /*flags*/) {
  return attempt([=] { *green = reinterpret_cast<CUgreenCtx>(new CUctx_st{++last_id, true}); });
}
CUresult cuCtxFromGreenCtx(CUcontext* context, CUgreenCtx green) {
  return attempt([=] { *context = reinterpret_cast<CUcontext>(green); });
}
CUresult cuGreenCtxDestroy(CUgreenCtx /*green*/) { return cuCtxSetCurrent(nullptr); }
CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* green) {
  return ask_about(
      stream, [=] { *green = current->green ? reinterpret_cast<CUgreenCtx>(current) : nullptr; });
}
#endif

CUresult cuMemAllocAsync(CUdeviceptr* data, std::size_t bytes, CUstream /*stream*/) {
  return allocate(memory_kind::device, data, bytes, nullptr);
}
CUresult cuMemAlloc_v2(CUdeviceptr* data, std::size_t bytes) {
  const cuMemAlloc_v2_params arguments{data, bytes};
  return profiled(CUPTI_DRIVER_TRACE_CBID_cuMemAlloc_v2, &arguments,
                  [=] { return allocate(memory_kind::device, data, bytes); });
}
CUresult cuMemFree_v2(CUdeviceptr data) {
  return profiled(CUPTI_DRIVER_TRACE_CBID_cuMemFree_v2, &data, [=] {
    return attempt([=] { gpu->release(memory_kind::device, address_of(data)); });
  });
}
CUresult cuMemAllocPitch_v2(CUdeviceptr* data, std::size_t* pitch, std::size_t width,
                            std::size_t height, unsigned element_bytes) {
  const cuMemAllocPitch_v2_params arguments{data, pitch, width, height, element_bytes};
  return profiled(CUPTI_DRIVER_TRACE_CBID_cuMemAllocPitch_v2, &arguments, [=] {
    *pitch = ferry::detail::pitch_for(width);
    return allocate(memory_kind::device, data, *pitch * height);
  });
}
CUresult cuMemAllocHost_v2(void** data, std::size_t bytes) {
  const cuMemAllocHost_v2_params arguments{data, bytes};
  return profiled(CUPTI_DRIVER_TRACE_CBID_cuMemAllocHost_v2, &arguments,
                  [=] { return allocate(memory_kind::pinned, data, bytes); });
}
CUresult cuMemHostAlloc(void** data, std::size_t bytes, unsigned flags) {
  const cuMemHostAlloc_params arguments{data, bytes, flags};
  return profiled(CUPTI_DRIVER_TRACE_CBID_cuMemHostAlloc, &arguments,
                  [=] { return allocate(memory_kind::pinned, data, bytes); });
}
CUresult cuMemFreeHost(void* data) {
  return profiled(CUPTI_DRIVER_TRACE_CBID_cuMemFreeHost, static_cast<const void*>(&data),
                  [=] { return attempt([=] { gpu->release(memory_kind::pinned, data); }); });
}
CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr* found, void* data, unsigned flags) {
  const cuMemHostGetDevicePointer_v2_params arguments{found, data, flags};
  return profiled(CUPTI_DRIVER_TRACE_CBID_cuMemHostGetDevicePointer_v2, &arguments,
                  [=] { return attempt([=] { *found = reinterpret_cast<CUdeviceptr>(data); }); });
}
CUresult cuMemHostRegister_v2(void* data, std::size_t bytes, unsigned flags) {
  const cuMemHostRegister_v2_params arguments{data, bytes, flags};
  return profiled(CUPTI_DRIVER_TRACE_CBID_cuMemHostRegister_v2, &arguments,
                  [=] { return between_copies([=] { gpu->register_host(data, bytes, {}); }); });
}
CUresult cuMemHostUnregister(void* data) {
  return profiled(CUPTI_DRIVER_TRACE_CBID_cuMemHostUnregister, static_cast<const void*>(&data),
                  [=] { return attempt([=] { gpu->unregister_host(data); }); });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** values,
                                CUdeviceptr address) {
  if (owner != getpid()) {
    return CUDA_ERROR_NOT_INITIALIZED;
  }
  const ferry::detail::pointer_info found = gpu->locate(address_of(address));
  const unsigned type =
      found.kind == memory_kind::device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
  for (unsigned index = 0; index < count && found.kind != memory_kind::pageable; ++index) {
    const auto give = [&]<class T>(T value) { *static_cast<T*>(values[index]) = value; };
    switch (names[index]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: give(type); break;
      case CU_POINTER_ATTRIBUTE_CONTEXT: give(made_in->of(found.begin)); break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: give(found.device); break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: give(found.begin); break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE: give(found.bytes); break;
      default: break;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return between_copies([=] {
    *stream = flags == CU_STREAM_DEFAULT ? reinterpret_cast<CUstream>(&blocking_stream)
                                         : gpu->create_stream(false);
    made_in->set(*stream, current);
  });
}
CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) {
  const bool blocking =
      stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD || is_blocking(stream);
  return ask_about(stream, [=] { *flags = blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING; });
}
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return ask_about(stream, [=] {
    CUcontext maker = made_in->of(stream);
    *context = maker != nullptr ? maker : current;
  });
}
CUresult cuStreamDestroy_v2(CUstream stream) {
  return between_copies([=] { gpu->destroy(stream); });
}
CUresult cuStreamSynchronize(CUstream stream) {
  return attempt([=] { gpu->synchronize(queue_of(stream)); });
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return attempt([=] { gpu->enqueue(queue_of(stream), [=] { function(data); }); });
}
CUresult cuMemsetD8Async(CUdeviceptr data, unsigned char value, std::size_t bytes,
                         CUstream stream) {
  return attempt([=] {
    gpu->fill(address_of(data), {.run = static_cast<std::ptrdiff_t>(bytes)},
              std::as_bytes(std::span(&value, 1)), queue_of(stream));
  });
}
CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr data, cuuint32_t value,
                              unsigned /*flags*/) {
  return attempt([=] {
    gpu->fill(address_of(data), {.run = sizeof value}, std::as_bytes(std::span(&value, 1)),
              queue_of(stream));
  });
}
CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return attempt([=] { gpu->queue_of(queue_of(stream))->begin_capture(); });
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* /*graph*/) {
  const CUresult status =
      attempt([=] { static_cast<void>(gpu->queue_of(queue_of(stream))->end_capture()); });
  return capture_is_invalidated.exchange(false) ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : status;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return attempt([=] {
    *status = gpu->is_capturing(queue_of(stream)) ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                  : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return between_copies([=] { *event = gpu->create_event(false); });
}
CUresult cuEventDestroy_v2(CUevent event) {
  return between_copies([=] { gpu->destroy(event); });
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return attempt([=] { gpu->record(event, queue_of(stream)); });
}
CUresult cuEventSynchronize(CUevent event) {
  return attempt([=] { gpu->synchronize(event); });
}
CUresult cuEventQuery(CUevent event) {
  bool done = false;
  const CUresult status = attempt([&] { done = gpu->done(event); });
  return status == CUDA_SUCCESS && !done ? CUDA_ERROR_NOT_READY : status;
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
