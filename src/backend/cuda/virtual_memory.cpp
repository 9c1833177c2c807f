#include "backend/cuda/virtual_memory.hpp"

#include "backend/cuda/call.hpp"

#include <fmt/format.h>

#include <bit>

namespace ferry::detail {
namespace {

void require_for_range(CUresult status, const char* call, CUdeviceptr address, std::size_t bytes) {
  if (status != CUDA_SUCCESS) {
    require(status, fmt::format("{} of {} bytes at {:#x}", call, bytes, address).c_str());
  }
}

}  // namespace

CUmemAllocationProp cuda_virtual_memory::enter_device() const {
  int device = 0;
  require(cudaGetDevice(&device), "cudaGetDevice");
  // The runtime gives a new thread its context by itself, but the driver does not.
  CUcontext current = nullptr;
  require(driver_.current_context(&current), "cuCtxGetCurrent");
  if (current == nullptr) {
    require(cudaSetDevice(device), "cudaSetDevice");
  }
  CUmemAllocationProp memory{};
  memory.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  memory.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  memory.location.id = device;
  return memory;
}

std::size_t cuda_virtual_memory::page_bytes() {
  if (!driver_.has_virtual_memory) {
    return 0;
  }
  const relaxed_capture relaxed;
  const CUmemAllocationProp memory = enter_device();
  int supported = 0;
  require(
      driver_.device_attribute(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                               memory.location.id),
      "cuDeviceGetAttribute");
  std::size_t bytes = 0;
  if (supported != 0) {
    require(driver_.granularity(&bytes, &memory, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
            "cuMemGetAllocationGranularity");
  }
  return bytes;
}

std::byte* cuda_virtual_memory::reserve(std::size_t bytes) {
  const std::size_t alignment = page_bytes();
  const relaxed_capture relaxed;
  CUdeviceptr address = 0;
  require_for_range(driver_.reserve_addresses(&address, bytes, alignment, 0, 0),
                    "cuMemAddressReserve", 0, bytes);
  return std::bit_cast<std::byte*>(address);
}

void cuda_virtual_memory::unreserve(std::byte* address, std::size_t bytes) {
  const relaxed_capture relaxed;
  static_cast<void>(enter_device());
  const auto start = std::bit_cast<CUdeviceptr>(address);
  require_for_range(driver_.free_addresses(start, bytes), "cuMemAddressFree", start, bytes);
}

void cuda_virtual_memory::map(std::byte* address, std::size_t bytes) {
  const relaxed_capture relaxed;
  const CUmemAllocationProp memory = enter_device();
  const auto start = std::bit_cast<CUdeviceptr>(address);
  CUmemGenericAllocationHandle handle = 0;
  require_for_range(driver_.create_memory(&handle, bytes, &memory, 0), "cuMemCreate", start, bytes);
  map_handle(handle, address, bytes, memory.location);
}

void cuda_virtual_memory::remap(std::byte* from, std::byte* to, std::size_t bytes) {
  const relaxed_capture relaxed;
  const CUmemAllocationProp memory = enter_device();
  const auto start = std::bit_cast<CUdeviceptr>(from);
  CUmemGenericAllocationHandle handle = 0;
  require_for_range(driver_.retain_memory(&handle, from), "cuMemRetainAllocationHandle", start,
                    bytes);
  map_handle(handle, to, bytes, memory.location);
  const CUresult status = driver_.unmap_memory(start, bytes);
  if (status != CUDA_SUCCESS) {
    driver_.unmap_memory(std::bit_cast<CUdeviceptr>(to), bytes);
  }
  require_for_range(status, "cuMemUnmap", start, bytes);
}

void cuda_virtual_memory::map_handle(CUmemGenericAllocationHandle handle, std::byte* address,
                                     std::size_t bytes, CUmemLocation device) const {
  const auto start = std::bit_cast<CUdeviceptr>(address);
  const CUresult mapped = driver_.map_memory(start, bytes, 0, handle, 0);
  // The mapping keeps the memory alive, so that unmapping alone frees it.
  CUresult status = driver_.release_memory(handle);
  require_for_range(mapped, "cuMemMap", start, bytes);
  const char* call = "cuMemRelease";
  if (status == CUDA_SUCCESS) {
    const CUmemAccessDesc access{device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    status = driver_.set_access(start, bytes, &access, 1);
    call = "cuMemSetAccess";
  }
  if (status != CUDA_SUCCESS) {
    driver_.unmap_memory(start, bytes);
  }
  require_for_range(status, call, start, bytes);
}

void cuda_virtual_memory::unmap(std::byte* address, std::size_t bytes) {
  const relaxed_capture relaxed;
  static_cast<void>(enter_device());
  const auto start = std::bit_cast<CUdeviceptr>(address);
  require_for_range(driver_.unmap_memory(start, bytes), "cuMemUnmap", start, bytes);
}

}  // namespace ferry::detail
