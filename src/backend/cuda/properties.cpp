#include "backend/cuda/properties.hpp"

#include "backend/cuda/call.hpp"

#include <fmt/format.h>

namespace ferry::detail {
namespace {

/// As nvidia-smi prints it.
std::string format_uuid(const cudaUUID_t& uuid) {
  std::string text = "GPU";
  for (int index = 0; index < 16; ++index) {
    const bool starts_group = index == 0 || (index >= 4 && index <= 10 && index % 2 == 0);
    text += fmt::format("{}{:02x}", starts_group ? "-" : "",
                        static_cast<unsigned char>(uuid.bytes[index]));
  }
  return text;
}

}  // namespace

device_properties query_properties(int device) {
  cudaDeviceProp all{};
  require(cudaGetDeviceProperties(&all, device), "cudaGetDeviceProperties");
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    require(cudaDeviceGetAttribute(&value, which, device), "cudaDeviceGetAttribute");
    return value;
  };
  int driver_version = 0;
  require(cudaDriverGetVersion(&driver_version), "cudaDriverGetVersion");
  return {
      .name = all.name,
      .uuid = format_uuid(all.uuid),
      .pci_address =
          fmt::format("{:04x}:{:02x}:{:02x}.0", all.pciDomainID, all.pciBusID, all.pciDeviceID),
      .driver_cuda_version = driver_version,
      .compute_major = all.major,
      .compute_minor = all.minor,
      .multiprocessors = all.multiProcessorCount,
      .copy_engines = all.asyncEngineCount,
      .memory_bytes = all.totalGlobalMem,
      .l2_bytes = static_cast<std::size_t>(all.l2CacheSize),
      .maps_host_memory = all.canMapHostMemory != 0,
      .registers_host_memory = attribute(cudaDevAttrHostRegisterSupported) != 0,
      .registers_read_only = attribute(cudaDevAttrHostRegisterReadOnlySupported) != 0,
      .uses_host_page_tables = attribute(cudaDevAttrPageableMemoryAccessUsesHostPageTables) != 0,
      .has_pools = attribute(cudaDevAttrMemoryPoolsSupported) != 0,
      .has_managed_memory = all.managedMemory != 0,
      .has_concurrent_managed_access = all.concurrentManagedAccess != 0,
      .has_wgmma = all.major == 9 && all.minor == 0,
      .max_pitch = static_cast<std::ptrdiff_t>(all.memPitch),
      .texture_alignment = static_cast<std::ptrdiff_t>(all.textureAlignment),
      .texture_pitch_alignment = static_cast<std::ptrdiff_t>(all.texturePitchAlignment),
      .texture_limits = {{{all.maxTexture1D},
                          {all.maxTexture2D[1], all.maxTexture2D[0]},
                          {all.maxTexture3D[2], all.maxTexture3D[1], all.maxTexture3D[0]}}},
      .surface_limits = {{{all.maxSurface1D},
                          {all.maxSurface2D[1], all.maxSurface2D[0]},
                          {all.maxSurface3D[2], all.maxSurface3D[1], all.maxSurface3D[0]}}},
      .max_linear_texels = attribute(cudaDevAttrMaxTexture1DLinearWidth),
      .pitched_texture_limits = {all.maxTexture2DLinear[1], all.maxTexture2DLinear[0],
                                 all.maxTexture2DLinear[2]},
  };
}

}  // namespace ferry::detail
