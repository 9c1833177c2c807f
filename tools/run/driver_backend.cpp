#include "run/driver_backend.hpp"

#include "driver/loaded_driver.hpp"
#include "system/process.hpp"

#include <ferry/error.hpp>

#include <algorithm>

namespace ferry::tools {
namespace {

thread_local int current_slot = 0;

/// Carries a symbol's name as a template argument, so that each is looked up once.
template <std::size_t Length>
struct symbol_name {
  consteval symbol_name(const char (&name)[Length]) { std::copy_n(name, Length, text); }
  char text[Length]{};
};

/// Each entry point is looked up when this library loads. A later look-up would take the dynamic
/// loader's lock while holding one of ferry's, and could deadlock with a library constructor that
/// copies.
template <symbol_name Symbol>
void* const driver_entry = find_in_driver(Symbol.text);

/// Calls the driver through its looked-up entry point, since a call by name would come back through
/// the preloaded hooks. `Function` supplies only the prototype.
template <class Function, symbol_name Symbol>
CUresult try_call(auto... args) noexcept {
  auto* const entry = reinterpret_cast<Function*>(driver_entry<Symbol>);
  return entry == nullptr ? CUDA_ERROR_NOT_FOUND : entry(args...);
}

#define FERRY_TRY_DRIVER(symbol, ...) try_call<decltype(symbol), #symbol>(__VA_ARGS__)
#define FERRY_DRIVER(symbol, ...) require(FERRY_TRY_DRIVER(symbol, __VA_ARGS__), #symbol)

void require(CUresult status, const char* symbol) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    throw out_of_memory(symbol);
  }
  if (status != CUDA_SUCCESS) {
    throw cuda_error(static_cast<cudaError_t>(status), symbol);
  }
}

CUdeviceptr unified(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

/// A green context shares the primary context and is destroyed by a call that ferry does not hook,
/// so the engine could not tell when its staging buffers are gone. Drivers before 12.4 have neither
/// green contexts nor this query.
bool is_in_green_context(CUstream stream) {
  void* green = nullptr;
  return try_call<CUresult(CUstream, void**), "cuStreamGetGreenCtx">(stream, &green) ==
             CUDA_SUCCESS &&
         green != nullptr;
}

}  // namespace

driver_backend& driver_backend::get() {
  static auto* const only = new driver_backend();
  return *only;
}

driver_backend::driver_backend() {
  int count = 0;
  FERRY_DRIVER(cuDeviceGetCount, &count);
  for (CUdevice gpu = 0; gpu < count; ++gpu) {
    std::array<char, 32> address{};
    FERRY_DRIVER(cuDeviceGetPCIBusId, address.data(), static_cast<int>(address.size()), gpu);
    const auto attribute = [gpu](CUdevice_attribute feature) {
      int value = 0;
      FERRY_DRIVER(cuDeviceGetAttribute, &value, feature, gpu);
      return value;
    };
    detail::device_properties& facts = gpus_.emplace_back();
    facts.pci_address = address.data();
    facts.max_pitch = attribute(CU_DEVICE_ATTRIBUTE_MAX_PITCH);
    facts.registers_host_memory = attribute(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED) != 0;
    facts.uses_host_page_tables =
        attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES) != 0;
  }
  slots_ = std::vector<context_slot>(gpus_.size() * contexts_per_gpu);
  detail::watch_process();
}

bool driver_backend::is_in_current_context(CUstream stream) {
  CUcontext context = nullptr;
  CUcontext current = nullptr;
  FERRY_DRIVER(cuStreamGetCtx, stream, &context);
  FERRY_DRIVER(cuCtxGetCurrent, &current);
  return context == current && !is_in_green_context(stream);
}

bool driver_backend::enter_current_context() {
  CUcontext context = nullptr;
  CUdevice gpu = 0;
  unsigned long long id = 0;
  FERRY_DRIVER(cuCtxGetCurrent, &context);
  FERRY_DRIVER(cuCtxGetDevice, &gpu);
  FERRY_DRIVER(cuCtxGetId, context, &id);
  const std::scoped_lock lock(mutex_);
  const auto first = slots_.begin() + gpu * contexts_per_gpu;
  const auto last = first + contexts_per_gpu;
  // A context that was reset keeps its handle. Its new id tells the engine that the staging buffers
  // and streams that it had there are gone.
  for (CUcontext wanted : {context, CUcontext{}}) {
    if (const auto found = std::ranges::find(first, last, wanted, &context_slot::context);
        found != last) {
      found->context = context;
      found->id = id + 1;
      current_slot = static_cast<int>(found - slots_.begin());
      return true;
    }
  }
  return false;
}

std::uint64_t driver_backend::id_of(CUcontext context) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(slots_, context, &context_slot::context);
  return found == slots_.end() ? 0 : found->id.load();
}

void driver_backend::forget(std::uint64_t destroyed) {
  const std::scoped_lock lock(mutex_);
  for (context_slot& each : slots_) {
    if (each.id == destroyed) {
      each.context = nullptr;
      each.id = 0;
    }
  }
}

bool driver_backend::owns(const void* address) {
  CUcontext owner = nullptr;
  CUcontext current = nullptr;
  CUpointer_attribute asked = CU_POINTER_ATTRIBUTE_CONTEXT;
  void* answer = static_cast<void*>(&owner);
  FERRY_DRIVER(cuPointerGetAttributes, 1U, &asked, &answer, unified(address));
  FERRY_DRIVER(cuCtxGetCurrent, &current);
  // Memory from a stream-ordered pool belongs to a GPU and has no context.
  return owner == current ||
         (owner == nullptr && locate(address).device == current_slot / contexts_per_gpu);
}

void driver_backend::exchange_capture_mode(CUstreamCaptureMode& mode) noexcept {
  FERRY_TRY_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
}

const detail::device_properties& driver_backend::properties(int device) {
  return gpus_.at(static_cast<std::size_t>(device / contexts_per_gpu));
}

int driver_backend::current_device() { return current_slot; }

void driver_backend::set_device(int device) {
  const std::scoped_lock lock(mutex_);
  FERRY_DRIVER(cuCtxSetCurrent, slots_.at(static_cast<std::size_t>(device)).context);
  current_slot = device;
}

std::uint64_t driver_backend::context_id(int device) noexcept {
  return slots_[static_cast<std::size_t>(device)].id;
}

void* driver_backend::allocate(detail::memory_kind /*pinned*/, std::size_t bytes,
                               pin_flags /*flags*/) {
  void* data = nullptr;
  FERRY_DRIVER(cuMemHostAlloc, &data, bytes, unsigned{CU_MEMHOSTALLOC_PORTABLE});
  return data;
}

void driver_backend::release(detail::memory_kind /*pinned*/, void* data) {
  FERRY_DRIVER(cuMemFreeHost, data);
}

void driver_backend::register_host(void* data, std::size_t bytes, pin_flags /*flags*/) {
  FERRY_DRIVER(cuMemHostRegister_v2, data, bytes, unsigned{CU_MEMHOSTREGISTER_PORTABLE});
}

void driver_backend::unregister_host(void* data) { FERRY_DRIVER(cuMemHostUnregister, data); }

detail::pointer_info driver_backend::locate(const void* address) {
  const std::optional<detail::pointer_info> found = locate_in_driver(address);
  if (!found) {
    throw error("ferry run: the driver does not say where this memory is");
  }
  return *found;
}

cudaStream_t driver_backend::create_stream(bool /*high_priority*/) {
  CUstream stream = nullptr;
  FERRY_DRIVER(cuStreamCreate, &stream, unsigned{CU_STREAM_NON_BLOCKING});
  return stream;
}

void driver_backend::destroy(cudaStream_t stream) { FERRY_DRIVER(cuStreamDestroy_v2, stream); }

bool driver_backend::is_capturing(cudaStream_t stream) {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult status = FERRY_TRY_DRIVER(cuStreamIsCapturing, stream, &capture);
  if (status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
    return true;
  }
  require(status, "cuStreamIsCapturing");
  return capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

void driver_backend::synchronize(cudaStream_t stream) { FERRY_DRIVER(cuStreamSynchronize, stream); }

cudaEvent_t driver_backend::create_event(bool /*timed*/) {
  CUevent event = nullptr;
  FERRY_DRIVER(cuEventCreate, &event, unsigned{CU_EVENT_DISABLE_TIMING});
  return event;
}

void driver_backend::destroy(cudaEvent_t event) { FERRY_DRIVER(cuEventDestroy_v2, event); }

void driver_backend::record(cudaEvent_t event, cudaStream_t stream) {
  FERRY_DRIVER(cuEventRecord, event, stream);
}

bool driver_backend::done(cudaEvent_t event) {
  const CUresult status = FERRY_TRY_DRIVER(cuEventQuery, event);
  if (status != CUDA_ERROR_NOT_READY) {
    require(status, "cuEventQuery");
  }
  return status == CUDA_SUCCESS;
}

void driver_backend::synchronize(cudaEvent_t event) { FERRY_DRIVER(cuEventSynchronize, event); }

void driver_backend::copy(const void* src, void* dst, std::size_t bytes, cudaStream_t stream) {
  FERRY_DRIVER(cuMemcpyAsync, unified(dst), unified(src), bytes, stream);
}

void driver_backend::copy_rows(const detail::piece& rows, cudaStream_t stream) {
  const detail::axis& along = rows.strided->axes().front();
  CUDA_MEMCPY2D request{};
  request.srcMemoryType = request.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
  request.srcDevice = unified(rows.src);
  request.dstDevice = unified(rows.dst);
  request.srcPitch = static_cast<std::size_t>(along.src_stride);
  request.dstPitch = static_cast<std::size_t>(along.dst_stride);
  request.WidthInBytes = static_cast<std::size_t>(rows.strided->run);
  request.Height = static_cast<std::size_t>(along.extent);
  FERRY_DRIVER(cuMemcpy2DAsync_v2, &request, stream);
}

}  // namespace ferry::tools
