#pragma once

#include <cupti.h>

#include <functional>

namespace ferry::test {

/// Runs a driver call between the callbacks that CUPTI would make for it.
CUresult profiled(CUpti_CallbackId id, const void* parameters,
                  const std::function<CUresult()>& call);

}  // namespace ferry::test
