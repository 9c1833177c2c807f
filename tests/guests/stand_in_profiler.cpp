// The part of CUPTI that `ferry trace` uses, in the stand-in driver's own library.
#include "guests/stand_in_profiler.hpp"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <set>
#include <thread>

namespace {

CUpti_CallbackFunc subscriber = nullptr;
CUpti_BuffersCallbackRequestFunc request_buffer = nullptr;
CUpti_BuffersCallbackCompleteFunc complete_buffer = nullptr;
std::set<CUpti_CallbackId> enabled;
std::atomic<std::uint32_t> last_correlation = 0;
/// The number of successful `cuMemHostRegister` calls whose callbacks have finished.
std::atomic<unsigned> registrations = 0;

std::uint64_t now() {
  return static_cast<std::uint64_t>(
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count());
}

void report_upload(const cuMemcpyHtoD_v2_params& call, std::uint64_t start,
                   std::uint32_t correlation) {
  std::uint8_t* buffer = nullptr;
  std::size_t bytes = 0;
  std::size_t max_records = 0;
  request_buffer(&buffer, &bytes, &max_records);
  CUpti_ActivityMemcpy5 record{};
  record.kind = CUPTI_ACTIVITY_KIND_MEMCPY;
  record.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
  record.bytes = call.ByteCount;
  record.start = start;
  record.end = now();
  record.correlationId = correlation;
  std::memcpy(buffer, &record, sizeof record);
  complete_buffer(nullptr, 0, buffer, bytes, sizeof record);
}

}  // namespace

CUresult ferry::test::profiled(CUpti_CallbackId id, const void* parameters,
                               const std::function<CUresult()>& call) {
  if (!enabled.contains(id)) {
    return call();
  }
  CUresult status = CUDA_SUCCESS;
  CUpti_CallbackData data{};
  data.functionParams = parameters;
  data.functionReturnValue = &status;
  data.correlationId = ++last_correlation;
  data.callbackSite = CUPTI_API_ENTER;
  subscriber(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
  const std::uint64_t start = now();
  const unsigned earlier_registrations = registrations;
  status = call();
  if (id == CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoD_v2) {
    report_upload(*static_cast<const cuMemcpyHtoD_v2_params*>(parameters), start,
                  data.correlationId);
  }
  // A second thread reports its unpinning only after the main thread has pinned the block again.
  if (id == CUPTI_DRIVER_TRACE_CBID_cuMemHostUnregister && gettid() != getpid() &&
      std::getenv("STAND_IN_UNPINS_SLOWLY") != nullptr) {
    while (registrations == earlier_registrations) {
      std::this_thread::yield();
    }
  }
  data.callbackSite = CUPTI_API_EXIT;
  subscriber(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
  if (id == CUPTI_DRIVER_TRACE_CBID_cuMemHostRegister_v2 && status == CUDA_SUCCESS) {
    ++registrations;
  }
  return status;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* /*handle*/, CUpti_CallbackFunc callback,
                           void* /*user*/) {
  if (std::getenv("STAND_IN_HAS_SUBSCRIBER") != nullptr) {
    return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  }
  subscriber = callback;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(std::uint32_t /*enable*/, CUpti_SubscriberHandle /*handle*/,
                                CUpti_CallbackDomain /*domain*/, CUpti_CallbackId id) {
  enabled.insert(id);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  request_buffer = request;
  complete_buffer = complete;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind /*kind*/) { return CUPTI_SUCCESS; }
CUptiResult cuptiActivityFlushAll(std::uint32_t /*flags*/) { return CUPTI_SUCCESS; }

CUptiResult cuptiActivityGetNextRecord(std::uint8_t* buffer, std::size_t /*bytes*/,
                                       CUpti_Activity** record) {
  const bool first = *record == nullptr;
  *record = reinterpret_cast<CUpti_Activity*>(buffer);
  return first ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUptiResult cuptiGetTimestamp(std::uint64_t* nanoseconds) {
  *nanoseconds = now();
  return CUPTI_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
