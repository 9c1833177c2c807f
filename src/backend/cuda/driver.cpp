#include "backend/cuda/driver.hpp"

#include "backend/status.hpp"

#include <ferry/error.hpp>

#include <dlfcn.h>

#include <string>

namespace ferry::detail {
namespace {

template <class Function>
bool find(void* library, const char* symbol, Function*& entry) {
  entry = reinterpret_cast<Function*>(dlsym(library, symbol));
  return entry != nullptr;
}

}  // namespace

driver_table::driver_table() {
  // An exported name keeps its signature for ever, whichever toolkit ferry is built with.
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  const bool complete =
      library != nullptr && find(library, "cuPointerGetAttributes", pointer_attributes) &&
      find(library, "cuDevicePrimaryCtxGetState", primary_context_state) &&
      find(library, "cuDevicePrimaryCtxRetain", retain_primary_context) &&
      find(library, "cuDevicePrimaryCtxRelease_v2", release_primary_context) &&
      find(library, "cuCtxGetCurrent", current_context) &&
      find(library, "cuCtxGetId", context_id) && find(library, "cuStreamGetCtx", stream_context) &&
      find(library, "cuCtxPushCurrent_v2", push_context) &&
      find(library, "cuCtxPopCurrent_v2", pop_context) &&
      find(library, "cuCtxGetDevice", context_device) &&
      find(library, "cuStreamBatchMemOp_v2", memory_operations);
  if (!complete) {
    throw_status(cudaErrorInsufficientDriver, "ferry needs a driver for CUDA 12 or later");
  }
  find(library, "cuCtxRecordEvent", record_context);
  has_virtual_memory = find(library, "cuDeviceGetAttribute", device_attribute) &&
                       find(library, "cuMemGetAllocationGranularity", granularity) &&
                       find(library, "cuMemAddressReserve", reserve_addresses) &&
                       find(library, "cuMemAddressFree", free_addresses) &&
                       find(library, "cuMemCreate", create_memory) &&
                       find(library, "cuMemRelease", release_memory) &&
                       find(library, "cuMemRetainAllocationHandle", retain_memory) &&
                       find(library, "cuMemMap", map_memory) &&
                       find(library, "cuMemUnmap", unmap_memory) &&
                       find(library, "cuMemSetAccess", set_access);
}

void require(CUresult status, const char* call) {
  if (status != CUDA_SUCCESS) {
    throw_status(static_cast<cudaError_t>(status), std::string("ferry: ") + call);
  }
}

}  // namespace ferry::detail
