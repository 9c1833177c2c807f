#pragma once

#include <array>
#include <cstddef>
#include <string>

namespace ferry::detail {

/// The most texels on each axis, slowest first, for an image of rank 1, 2 and 3.
using image_limits = std::array<std::array<std::ptrdiff_t, 3>, 3>;

struct device_properties {
  std::string name;
  std::string uuid;
  std::string pci_address;
  /// The newest CUDA that the driver supports, as 13000 for 13.0.
  int driver_cuda_version = 0;
  int compute_major = 0;
  int compute_minor = 0;
  int multiprocessors = 0;
  int copy_engines = 0;
  std::size_t memory_bytes = 0;
  std::size_t l2_bytes = 0;

  bool maps_host_memory = false;
  bool registers_host_memory = false;
  bool registers_read_only = false;
  /// The GPU reads pageable memory as fast as pinned, as on Grace Hopper.
  bool uses_host_page_tables = false;
  bool has_pools = false;
  bool has_managed_memory = false;
  /// The host and kernels may touch managed memory at once, and it can be prefetched.
  bool has_concurrent_managed_access = false;
  /// The tensor-core instructions of `matmul_kernel::tensor`, which only Hopper has.
  bool has_wgmma = false;

  std::ptrdiff_t max_pitch = 0;
  std::ptrdiff_t texture_alignment = 0;
  std::ptrdiff_t texture_pitch_alignment = 0;
  image_limits texture_limits{};
  image_limits surface_limits{};
  std::ptrdiff_t max_linear_texels = 0;
  /// Rows, columns and pitch.
  std::array<std::ptrdiff_t, 3> pitched_texture_limits{};
};

}  // namespace ferry::detail
