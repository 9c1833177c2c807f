#include "run/guest_backend.hpp"

#include "driver/loaded_driver.hpp"
#include "system/process.hpp"

#include <ferry/error.hpp>

#include <algorithm>

namespace ferry::tools {
namespace {

thread_local int current_seat = 0;

/// Carries a symbol's name as a template argument, so that each is looked up once.
template <std::size_t Length>
struct symbol_name {
  consteval symbol_name(const char (&name)[Length]) { std::copy_n(name, Length, text); }
  char text[Length]{};
};

/// Found as the library loads. A look-up takes the loader's lock, which under one of ferry's could
/// deadlock with a library constructor that copies.
template <symbol_name Symbol>
void* const driver_entry = find_in_driver(Symbol.text);

/// `Function` is only the prototype: a call by name would come back through the preloaded hooks.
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

/// Such a context borrows the primary one and ends by a call of its own, so the engine could not
/// tell when its ring is gone. A driver before 12.4 has none, and lacks this call.
bool is_in_green_context(CUstream stream) {
  void* green = nullptr;
  return try_call<CUresult(CUstream, void**), "cuStreamGetGreenCtx">(stream, &green) ==
             CUDA_SUCCESS &&
         green != nullptr;
}

}  // namespace

guest_backend& guest_backend::get() {
  static auto* const only = new guest_backend();
  return *only;
}

guest_backend::guest_backend() {
  int count = 0;
  FERRY_DRIVER(cuDeviceGetCount, &count);
  for (CUdevice gpu = 0; gpu < count; ++gpu) {
    std::array<char, 32> address{};
    FERRY_DRIVER(cuDeviceGetPCIBusId, address.data(), static_cast<int>(address.size()), gpu);
    const auto has = [gpu](CUdevice_attribute feature) {
      int value = 0;
      FERRY_DRIVER(cuDeviceGetAttribute, &value, feature, gpu);
      return value != 0;
    };
    detail::device_properties& facts = gpus_.emplace_back();
    facts.pci_address = address.data();
    facts.registers_host_memory = has(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED);
    facts.uses_host_page_tables =
        has(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES);
  }
  seats_ = std::vector<seat>(gpus_.size() * contexts_per_gpu);
  detail::watch_process();
}

bool guest_backend::is_in_current_context(CUstream stream) {
  CUcontext context = nullptr;
  CUcontext current = nullptr;
  FERRY_DRIVER(cuStreamGetCtx, stream, &context);
  FERRY_DRIVER(cuCtxGetCurrent, &current);
  return context == current && !is_in_green_context(stream);
}

bool guest_backend::enter_current_context() {
  CUcontext context = nullptr;
  CUdevice gpu = 0;
  unsigned long long id = 0;
  FERRY_DRIVER(cuCtxGetCurrent, &context);
  FERRY_DRIVER(cuCtxGetDevice, &gpu);
  FERRY_DRIVER(cuCtxGetId, context, &id);
  const std::scoped_lock lock(mutex_);
  const auto first = seats_.begin() + gpu * contexts_per_gpu;
  const auto last = first + contexts_per_gpu;
  // A context that was reset keeps its handle. Its new id tells the engine that the ring is gone.
  for (CUcontext wanted : {context, CUcontext{}}) {
    if (const auto found = std::ranges::find(first, last, wanted, &seat::context); found != last) {
      found->context = context;
      found->id = id + 1;
      current_seat = static_cast<int>(found - seats_.begin());
      return true;
    }
  }
  return false;
}

std::uint64_t guest_backend::id_of(CUcontext context) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(seats_, context, &seat::context);
  return found == seats_.end() ? 0 : found->id.load();
}

void guest_backend::forget(std::uint64_t destroyed) {
  const std::scoped_lock lock(mutex_);
  for (seat& each : seats_) {
    if (each.id == destroyed) {
      each.context = nullptr;
      each.id = 0;
    }
  }
}

bool guest_backend::owns(const void* address) {
  CUcontext owner = nullptr;
  CUcontext current = nullptr;
  CUpointer_attribute asked = CU_POINTER_ATTRIBUTE_CONTEXT;
  void* answer = static_cast<void*>(&owner);
  FERRY_DRIVER(cuPointerGetAttributes, 1U, &asked, &answer, unified(address));
  FERRY_DRIVER(cuCtxGetCurrent, &current);
  // The memory of a pool belongs to a GPU, and to no context.
  return owner == current ||
         (owner == nullptr && locate(address).device == current_seat / contexts_per_gpu);
}

void guest_backend::exchange_capture_mode(CUstreamCaptureMode& mode) noexcept {
  FERRY_TRY_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
}

const detail::device_properties& guest_backend::properties(int device) {
  return gpus_.at(static_cast<std::size_t>(device / contexts_per_gpu));
}

int guest_backend::current_device() { return current_seat; }

std::uint64_t guest_backend::context_id(int device) noexcept {
  return seats_[static_cast<std::size_t>(device)].id;
}

void guest_backend::register_host(void* data, std::size_t bytes, pin_flags /*flags*/) {
  FERRY_DRIVER(cuMemHostRegister_v2, data, bytes, unsigned{CU_MEMHOSTREGISTER_PORTABLE});
}

void guest_backend::unregister_host(void* data) { FERRY_DRIVER(cuMemHostUnregister, data); }

detail::pointer_info guest_backend::locate(const void* address) {
  const std::optional<detail::pointer_info> found = locate_in_driver(address);
  if (!found) {
    refuse();
  }
  return *found;
}

cudaStream_t guest_backend::create_stream(bool /*urgent*/) {
  CUstream stream = nullptr;
  FERRY_DRIVER(cuStreamCreate, &stream, unsigned{CU_STREAM_NON_BLOCKING});
  return stream;
}

void guest_backend::destroy(cudaStream_t stream) { FERRY_DRIVER(cuStreamDestroy_v2, stream); }

bool guest_backend::is_capturing(cudaStream_t stream) {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult status = FERRY_TRY_DRIVER(cuStreamIsCapturing, stream, &capture);
  if (status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
    return true;
  }
  require(status, "cuStreamIsCapturing");
  return capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

void guest_backend::synchronize(cudaStream_t stream) { FERRY_DRIVER(cuStreamSynchronize, stream); }

cudaEvent_t guest_backend::create_event(bool /*timed*/) {
  CUevent event = nullptr;
  FERRY_DRIVER(cuEventCreate, &event, unsigned{CU_EVENT_DISABLE_TIMING});
  return event;
}

void guest_backend::destroy(cudaEvent_t event) { FERRY_DRIVER(cuEventDestroy_v2, event); }

void guest_backend::record(cudaEvent_t event, cudaStream_t stream) {
  FERRY_DRIVER(cuEventRecord, event, stream);
}

bool guest_backend::done(cudaEvent_t event) {
  const CUresult status = FERRY_TRY_DRIVER(cuEventQuery, event);
  if (status != CUDA_ERROR_NOT_READY) {
    require(status, "cuEventQuery");
  }
  return status == CUDA_SUCCESS;
}

void guest_backend::synchronize(cudaEvent_t event) { FERRY_DRIVER(cuEventSynchronize, event); }

void guest_backend::copy(const void* src, void* dst, std::size_t bytes, cudaStream_t stream) {
  FERRY_DRIVER(cuMemcpyAsync, unified(dst), unified(src), bytes, stream);
}

void guest_backend::copy_rows(const detail::piece& rows, cudaStream_t stream) {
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

void guest_backend::refuse() { throw error("ferry run: this copy needs more than staging"); }

}  // namespace ferry::tools

// These take the place of backend/backend.cpp, and so keep the other back ends out of the library.
namespace ferry::detail {

backend& active_backend() { return tools::guest_backend::get(); }

bool backend_started() noexcept { return true; }

}  // namespace ferry::detail
