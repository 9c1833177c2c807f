// Work that one thread queues while another is copying.
#include "guests/blocking_call.hpp"
#include "guests/driver_calls.hpp"
#include "guests/raced_download.hpp"

#include <array>
#include <utility>

namespace guest {
namespace {

/// Whether `work` returns while another thread's download is held back on a stream of its own.
bool returns_beside_a_waiting_copy(const std::function<void()>& work,
                                   CUstream gated = new_stream()) {
  bytes back(2 * mib);
  const CUdeviceptr gpu = allocate(back.size());
  must(cuMemcpyDtoH(back.data(), gpu, back.size()));
  std::jthread copier;
  return returns_before(gated, [&] {
    copier =
        start_blocking_call([&] { must(cuMemcpyDtoHAsync(back.data(), gpu, back.size(), gated)); });
    work();
  });
}

}  // namespace

void write_during_downloads() {
  const CUdeviceptr gpu = allocate(raced_bytes);
  const CUdeviceptr last = gpu + raced_bytes - 1;
  CUstream own = new_stream();
  CUstream blocking = new_stream(CU_STREAM_DEFAULT);
  const std::array<std::pair<CUstream, CUstream>, 4> readers_and_writers{
      {{own, own}, {nullptr, CU_STREAM_LEGACY}, {nullptr, blocking}, {blocking, nullptr}}};
  const auto race = [&](CUstream reader, const std::function<CUresult()>& write) {
    must(cuMemsetD8Async(gpu, 1, raced_bytes, nullptr));
    must(cuCtxSynchronize());
    expect_to_come_after(
        [&](unsigned char* back) {
          must(cuMemcpyDtoHAsync(back, gpu, raced_bytes, reader));
          must(cuStreamSynchronize(reader));
        },
        with_this_context([&] { must(write()); }));
    must(cuCtxSynchronize());
  };
  for (const auto& streams : readers_and_writers) {
    race(streams.first, [&] { return cuMemsetD8Async(last, 2, 1, streams.second); });
  }
  race(own, [&] {
    return from_look_up<decltype(cuMemsetD8Async)>("cuMemsetD8Async", 0)(last, 2, 1, own);
  });
  const bytes twos(2 * mib, 2);
  for (const std::size_t count : {std::size_t{1}, twos.size()}) {
    race(nullptr, [&] { return cuMemcpyHtoD(last + 1 - count, twos.data(), count); });
  }
}

void work_beside_a_waiting_copy() {
  const CUdeviceptr gpu = allocate(1);
  CUstream other = new_stream();
  for (CUstream stream : {other, CUstream()}) {
    note("a fill passes a waiting copy",
         returns_beside_a_waiting_copy([&] { must(cuMemsetD8Async(gpu, 2, 1, stream)); }));
  }
}

void write_value_behind_a_waiting_copy() {
  const CUdeviceptr gpu = allocate(sizeof(cuuint32_t));
  CUstream gated = new_stream();
  note("a value write passes a waiting copy",
       returns_beside_a_waiting_copy([&] { must(cuStreamWriteValue32(gated, gpu, 2, 0)); }, gated));
}

void capture_beside_copies() {
  const CUdeviceptr gpu = allocate(4 * mib);
  const bytes sent = random_bytes(2 * mib);
  CUstream other = new_stream();
  const auto capture = [&](unsigned flags) {
    CUstream captured = new_stream(flags);
    CUgraph graph = nullptr;
    must(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
    must(cuMemsetD8Async(gpu, 2, 1, captured));
    must(cuMemsetD8Async(gpu + mib, 2, 1, other));
    must(cuMemcpyHtoDAsync(gpu + 2 * mib, sent.data(), sent.size(), other));
    must(cuStreamEndCapture(captured, &graph));
  };
  returns_beside_a_waiting_copy([&] {
    capture(CU_STREAM_NON_BLOCKING);
    capture(CU_STREAM_DEFAULT);
  });
}

void capture_between_waiting_copies() {
  const CUdeviceptr gpu = allocate(2 * mib);
  CUstream gated = new_stream();
  std::vector<bytes> back(3, bytes(2 * mib));
  round_trip();
  must(cuMemsetD8Async(gpu, 7, 2 * mib, gated));
  std::atomic_flag opened;
  must(cuLaunchHostFunc(
      gated, [](void* gate) { static_cast<std::atomic_flag*>(gate)->wait(false); }, &opened));
  std::vector<std::jthread> callers;
  const auto call_next = [&](const std::function<CUresult()>& call) {
    callers.push_back(start_blocking_call([call] { must(call()); }));
  };
  const auto download = [&](bytes& to) {
    call_next([&] { return cuMemcpyDtoHAsync(to.data(), gpu, to.size(), gated); });
  };
  download(back[0]);
  download(back[1]);
  call_next([&] { return cuStreamBeginCapture(gated, CU_STREAM_CAPTURE_MODE_RELAXED); });
  download(back[2]);
  opened.test_and_set();
  opened.notify_one();
  callers.clear();
  CUgraph graph = nullptr;
  must(cuStreamEndCapture(gated, &graph));
  for (const bytes& each : back) {
    note("a download gives", each.back());
  }
}

void copy_beside_waiting_calls() {
  const bytes sent = random_bytes(mib);
  const CUdeviceptr gpu = allocate(sent.size());
  const CUdeviceptr watched = allocate(1);
  CUstream gated = new_stream();
  CUstream other = new_stream();
  must(cuMemcpyHtoD(gpu, sent.data(), sent.size()));
  // After the first copy has met a waiting call, `ferry run` tracks the stream of every call. The
  // second copy therefore sees that the waiting call is on another stream.
  for (CUstream stream : {other, other, gated}) {
    unsigned char byte = 0;
    std::jthread waiter;
    note("a copy passes a waiting call", returns_before(gated, [&] {
           waiter = start_blocking_call([&] { must(cuMemcpyDtoHAsync(&byte, watched, 1, gated)); });
           must(cuMemcpyHtoDAsync(gpu, sent.data(), sent.size(), stream));
         }));
  }
}

}  // namespace guest
