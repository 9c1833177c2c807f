#pragma once

#include "plan/machine_facts.hpp"

#include <cuda.h>

#include <array>

namespace ferry::detail {

using pointer_query = CUresult(unsigned, CUpointer_attribute*, void**, CUdeviceptr);

/// Asks `cuPointerGetAttributes`, wherever the caller found that.
inline CUresult locate_with(pointer_query* query, const void* address,
                            pointer_info& found) noexcept {
  unsigned type = 0;
  unsigned managed = 0;
  std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                   CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_DEVICE_POINTER};
  std::array<void*, names.size()> values{&type,         &managed,
                                         &found.device, static_cast<void*>(&found.begin),
                                         &found.bytes,  static_cast<void*>(&found.device_address)};
  const CUresult status =
      query(names.size(), names.data(), values.data(), reinterpret_cast<CUdeviceptr>(address));
  if (managed != 0) {
    found.kind = memory_kind::managed;
  } else if (type == CU_MEMORYTYPE_DEVICE) {
    found.kind = memory_kind::device;
  } else if (type == CU_MEMORYTYPE_HOST) {
    found.kind = memory_kind::pinned;
  } else {
    found = {};
  }
  return status;
}

}  // namespace ferry::detail
