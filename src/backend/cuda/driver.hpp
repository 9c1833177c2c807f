#pragma once

#include <cuda.h>

namespace ferry::detail {

/// The driver calls that the runtime has no match for. They are looked up at run time, so that
/// ferry loads on a machine with no driver.
struct driver_table {
  driver_table();

  CUresult (*pointer_attributes)(unsigned, CUpointer_attribute*, void**, CUdeviceptr) = nullptr;
  CUresult (*primary_context_state)(CUdevice, unsigned*, int*) = nullptr;
  CUresult (*retain_primary_context)(CUcontext*, CUdevice) = nullptr;
  CUresult (*release_primary_context)(CUdevice) = nullptr;
  CUresult (*current_context)(CUcontext*) = nullptr;
  CUresult (*context_id)(CUcontext, unsigned long long*) = nullptr;
  CUresult (*stream_context)(CUstream, CUcontext*) = nullptr;
  CUresult (*push_context)(CUcontext) = nullptr;
  CUresult (*pop_context)(CUcontext*) = nullptr;
  CUresult (*context_device)(CUdevice*) = nullptr;
  CUresult (*memory_operations)(CUstream, unsigned, CUstreamBatchMemOpParams*, unsigned) = nullptr;
  /// Null before CUDA 12.5.
  CUresult (*record_context)(CUcontext, CUevent) = nullptr;

  /// Whether all of the following were found.
  bool has_virtual_memory = false;
  decltype(cuDeviceGetAttribute)* device_attribute = nullptr;
  decltype(cuMemGetAllocationGranularity)* granularity = nullptr;
  decltype(cuMemAddressReserve)* reserve_addresses = nullptr;
  decltype(cuMemAddressFree)* free_addresses = nullptr;
  decltype(cuMemCreate)* create_memory = nullptr;
  decltype(cuMemRelease)* release_memory = nullptr;
  decltype(cuMemRetainAllocationHandle)* retain_memory = nullptr;
  decltype(cuMemMap)* map_memory = nullptr;
  decltype(cuMemUnmap)* unmap_memory = nullptr;
  decltype(cuMemSetAccess)* set_access = nullptr;
};

/// Driver and runtime errors have the same numbers.
void require(CUresult status, const char* call);

}  // namespace ferry::detail
