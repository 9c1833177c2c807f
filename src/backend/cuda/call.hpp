#pragma once

#include "system/process.hpp"

#include <cuda_runtime_api.h>

namespace ferry::detail {

/// Throws for a failed call, after clearing it from the thread's last-error slot, where a program
/// that shares ferry's runtime would take it for its own.
void require(cudaError_t status, const char* call);

/// Lets this thread allocate and wait while some other stream is being captured, which CUDA would
/// otherwise refuse, spoiling that capture. Every CUDA call is under this or a bare `exit_delay`.
class relaxed_capture {
 public:
  relaxed_capture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  relaxed_capture(const relaxed_capture&) = delete;
  relaxed_capture& operator=(const relaxed_capture&) = delete;
  ~relaxed_capture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  exit_delay delay_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace ferry::detail
