// Lets one GPU run the code for machines that it is not, as FERRY_TEST_CARD says:
//
// split       Two devices. The second is another context on the same GPU, so the real driver judges
//             whose streams, events and memory may be used where. No link lies between them.
// old-driver  A driver from before CUDA 12.5, which cannot record a whole context in an event.
//
// The linker's --wrap sends this program's calls here.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string_view>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names
extern "C" {
decltype(dlsym) __real_dlsym;
decltype(cudaGetDeviceCount) __real_cudaGetDeviceCount;
decltype(cudaGetDevice) __real_cudaGetDevice;
decltype(cudaSetDevice) __real_cudaSetDevice;
decltype(cudaGetDeviceProperties) __real_cudaGetDeviceProperties;
decltype(cudaGetDeviceProperties) __real_cudaGetDeviceProperties_v2;
decltype(cudaDeviceGetAttribute) __real_cudaDeviceGetAttribute;
decltype(cudaMemPoolCreate) __real_cudaMemPoolCreate;
decltype(cudaMemcpyPeerAsync) __real_cudaMemcpyPeerAsync;
decltype(cudaDeviceEnablePeerAccess) __real_cudaDeviceEnablePeerAccess;
decltype(cudaDeviceDisablePeerAccess) __real_cudaDeviceDisablePeerAccess;
}

namespace {

bool disguised_as(std::string_view name) {
  const char* asked = std::getenv("FERRY_TEST_CARD");
  return asked != nullptr && asked == name;
}

bool is_split() {
  static const bool split = disguised_as("split");
  return split;
}

bool is_second(int device) { return is_split() && device == 1; }
int real_number(int device) { return is_second(device) ? 0 : device; }

void* driver_entry(const char* symbol) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return __real_dlsym(library, symbol);
}

template <class... Args>
CUresult driver(const char* symbol, Args... args) {
  return reinterpret_cast<CUresult (*)(Args...)>(driver_entry(symbol))(args...);
}

cudaError_t as_runtime(CUresult status) { return static_cast<cudaError_t>(status); }

std::atomic<CUcontext> second = nullptr;
/// Pool memory belongs to no context.
std::atomic<CUmemoryPool> second_pool = nullptr;

CUcontext context_of(int device) {
  CUcontext context = nullptr;
  if (device == 0) {
    driver("cuDevicePrimaryCtxRetain", &context, 0);
    return context;
  }
  static std::once_flag made;
  std::call_once(made, [&] {
    driver("cuCtxCreate_v2", &context, 0U, 0);
    driver("cuCtxPopCurrent_v2", &context);
    second = context;
  });
  return second;
}

bool on_second() {
  CUcontext current = nullptr;
  return second != nullptr && driver("cuCtxGetCurrent", &current) == CUDA_SUCCESS &&
         current == second;
}

CUresult primary_state(CUdevice device, unsigned* flags, int* active) {
  *active = second != nullptr ? 1 : 0;
  return device == 1 ? CUDA_SUCCESS : driver("cuDevicePrimaryCtxGetState", device, flags, active);
}

CUresult retain_primary(CUcontext* context, CUdevice device) {
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult release_primary(CUdevice device) {
  return device == 1 ? CUDA_SUCCESS : driver("cuDevicePrimaryCtxRelease_v2", device);
}

CUresult context_device(CUdevice* device) {
  *device = on_second() ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult pointer_attributes(unsigned count, CUpointer_attribute* names, void** values,
                            CUdeviceptr address) {
  const auto belongs_to = [&](void* owner, CUpointer_attribute kind) {
    void* found = nullptr;
    return owner != nullptr &&
           driver("cuPointerGetAttribute", &found, kind, address) == CUDA_SUCCESS && found == owner;
  };
  // Looked up once, since every copy comes here.
  static auto* const real =
      reinterpret_cast<decltype(&cuPointerGetAttributes)>(driver_entry("cuPointerGetAttributes"));
  const CUresult status = real(count, names, values, address);
  for (unsigned index = 0; index < count; ++index) {
    if (names[index] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL &&
        (belongs_to(second, CU_POINTER_ATTRIBUTE_CONTEXT) ||
         belongs_to(second_pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE))) {
      *static_cast<int*>(values[index]) = 1;
    }
  }
  return status;
}

void* split_entry(std::string_view symbol) {
  void* found = nullptr;
  const auto shared_job = [&](std::string_view name, auto* entry) {
    found = symbol == name ? reinterpret_cast<void*>(entry) : found;
  };
  shared_job("cuDevicePrimaryCtxGetState", primary_state);
  shared_job("cuDevicePrimaryCtxRetain", retain_primary);
  shared_job("cuDevicePrimaryCtxRelease_v2", release_primary);
  shared_job("cuCtxGetDevice", context_device);
  shared_job("cuPointerGetAttributes", pointer_attributes);
  return found;
}

}  // namespace

extern "C" {

void* __wrap_dlsym(void* library, const char* symbol) {
  if (symbol == std::string_view("cuCtxRecordEvent") && disguised_as("old-driver")) {
    return nullptr;
  }
  void* own = is_split() ? split_entry(symbol) : nullptr;
  return own != nullptr ? own : __real_dlsym(library, symbol);
}

cudaError_t __wrap_cudaGetDeviceCount(int* count) {
  const cudaError_t status = __real_cudaGetDeviceCount(count);
  *count = status == cudaSuccess && is_split() ? 2 : *count;
  return status;
}

cudaError_t __wrap_cudaGetDevice(int* device) {
  *device = 1;
  return on_second() ? cudaSuccess : __real_cudaGetDevice(device);
}

cudaError_t __wrap_cudaSetDevice(int device) {
  return is_second(device) ? as_runtime(driver("cuCtxSetCurrent", context_of(1)))
                           : __real_cudaSetDevice(device);
}

#if CUDART_VERSION >= 13000
cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp* all, int device) {
  return __real_cudaGetDeviceProperties(all, real_number(device));
}
#else
cudaError_t __wrap_cudaGetDeviceProperties_v2(cudaDeviceProp* all, int device) {
  return __real_cudaGetDeviceProperties_v2(all, real_number(device));
}
#endif

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  return __real_cudaDeviceGetAttribute(value, which, real_number(device));
}

cudaError_t __wrap_cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* asked) {
  cudaMemPoolProps wanted = *asked;
  wanted.location.id = real_number(asked->location.id);
  const cudaError_t status = __real_cudaMemPoolCreate(pool, &wanted);
  if (status == cudaSuccess && is_second(asked->location.id)) {
    second_pool = *pool;
  }
  return status;
}

cudaError_t __wrap_cudaMemcpyPeerAsync(void* dst, int dst_device, const void* src, int src_device,
                                       std::size_t bytes, cudaStream_t stream) {
  return is_split() ? as_runtime(driver("cuMemcpyPeerAsync", dst, context_of(dst_device), src,
                                        context_of(src_device), bytes, stream))
                    : __real_cudaMemcpyPeerAsync(dst, dst_device, src, src_device, bytes, stream);
}

cudaError_t __wrap_cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return is_split() ? as_runtime(driver("cuCtxEnablePeerAccess", context_of(peer), flags))
                    : __real_cudaDeviceEnablePeerAccess(peer, flags);
}

cudaError_t __wrap_cudaDeviceDisablePeerAccess(int peer) {
  return is_split() ? as_runtime(driver("cuCtxDisablePeerAccess", context_of(peer)))
                    : __real_cudaDeviceDisablePeerAccess(peer);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
