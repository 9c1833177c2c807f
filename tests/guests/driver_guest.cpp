// A program on CUDA's driver API. It runs on the real driver and on the stand-in.
#include "guests/driver_calls.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <iterator>
#include <numeric>
#include <thread>

// NOLINTNEXTLINE(readability-identifier-naming): cuda.h declares it only under other options
extern "C" CUresult cuMemcpyDtoH_v2_ptds(void*, CUdeviceptr, size_t);

namespace guest {
namespace {

using namespace std::chrono_literals;

void entries() {
  start();
  const CUdeviceptr gpu = allocate(size);
  CUstream stream = new_stream();
  unsigned seed = 0;
  const auto each_way = [&](const auto& up, const auto& down) {
    const bytes sent = random_bytes(size, ++seed);
    bytes back(size);
    must(up(gpu, sent.data(), size));
    expect(contents_of(gpu, size) == sent, "an upload");
    must(down(back.data(), gpu, size));
    must(cuCtxSynchronize());
    expect(back == sent, "a download");
  };
  using upload = decltype(cuMemcpyHtoD);
  using download = decltype(cuMemcpyDtoH);
  each_way(cuMemcpyHtoD, cuMemcpyDtoH);
  each_way(from_library<upload>("cuMemcpyHtoD_v2"), from_library<download>("cuMemcpyDtoH_v2_ptds"));
  for (const cuuint64_t flags : {0U, 1U, 2U}) {
    each_way(from_look_up<upload>("cuMemcpyHtoD", flags),
             from_look_up<download>("cuMemcpyDtoH", flags));
  }
  each_way([&](auto... all) { return cuMemcpyHtoDAsync(all..., stream); },
           [&](auto... all) { return cuMemcpyDtoHAsync(all..., stream); });
  const auto unified = [](const void* data) { return reinterpret_cast<CUdeviceptr>(data); };
  each_way([&](auto dst, auto src, auto count) { return cuMemcpy(dst, unified(src), count); },
           [&](auto dst, auto src, auto count) {
             return cuMemcpyAsync(unified(dst), src, count, stream);
           });
}

void rows() {
  start();
  for (const std::size_t width : {12U, 1000U}) {
    const std::size_t host_pitch = 2 * width + 1;
    const std::size_t gpu_pitch = width + 24;
    bytes host = random_bytes(2 * size);
    CUDA_MEMCPY2D up = rows_between(host, 0, true, width, host_pitch, gpu_pitch);
    const std::size_t count = (up.Height + 1) * gpu_pitch;
    up.dstDevice = allocate(count);
    up.srcXInBytes = 3;
    up.dstY = 1;
    must(cuMemsetD8Async(up.dstDevice, 7, count, nullptr));
    must(cuMemcpy2DUnaligned(&up));
    bytes back(host.size(), 9);
    CUDA_MEMCPY2D down = rows_between(back, up.dstDevice, false, width, host_pitch, gpu_pitch);
    down.srcY = 1;
    must(cuMemcpy2DAsync(&down, nullptr));
    bytes on_gpu(count, 7);
    bytes on_host(host.size(), 9);
    for (std::size_t row = 0; row < up.Height; ++row) {
      std::memcpy(&on_gpu[(row + 1) * gpu_pitch], &host[row * host_pitch + 3], width);
      std::memcpy(&on_host[row * host_pitch], &host[row * host_pitch + 3], width);
    }
    expect(contents_of(up.dstDevice, count) == on_gpu && back == on_host, "rows and their gaps");
  }
}

void requests() {
  start();
  constexpr std::size_t width = 1000;
  constexpr std::size_t host_pitch = 1003;
  CUdeviceptr gpu = 0;
  std::size_t pitch = 0;
  must(cuMemAllocPitch(&gpu, &pitch, width, size / host_pitch, 4));
  const std::size_t count = size / host_pitch * pitch;
  unsigned seed = 0;
  const auto each_way = [&]<class Request>(const std::function<CUresult(Request)>& copy) {
    bytes host = random_bytes(size, ++seed);
    bytes back(size, 9);
    const auto up = rows_between<Request>(host, gpu, true, width, host_pitch, pitch);
    must(cuMemsetD8Async(gpu, 7, count, nullptr));
    must(cuCtxSynchronize());
    must(copy(up));
    must(copy(rows_between<Request>(back, gpu, false, width, host_pitch, pitch)));
    bytes on_gpu(count, 7);
    bytes on_host(size, 9);
    for (std::size_t row = 0; row < up.Height; ++row) {
      std::memcpy(&on_gpu[row * pitch], &host[row * host_pitch], width);
      std::memcpy(&on_host[row * host_pitch], &host[row * host_pitch], width);
    }
    expect(contents_of(gpu, count) == on_gpu && back == on_host, "a request");
  };
  for (const cuuint64_t flags : {0U, 2U}) {
    each_way(std::function([&](CUDA_MEMCPY2D rows) {
      return from_look_up<decltype(cuMemcpy2D)>("cuMemcpy2D", flags)(&rows);
    }));
    each_way(std::function([&](CUDA_MEMCPY3D slice) {
      slice.Depth = 1;
      return from_look_up<decltype(cuMemcpy3D)>("cuMemcpy3D", flags)(&slice);
    }));
    each_way(std::function([&](CUDA_MEMCPY3D slice) {
      slice.Depth = 1;
      return from_look_up<decltype(cuMemcpy3DAsync)>("cuMemcpy3DAsync", flags)(&slice, nullptr);
    }));
  }
  bytes host = random_bytes(size, ++seed);
  auto volume = rows_between<CUDA_MEMCPY3D>(host, gpu, true, width, host_pitch, pitch);
  volume.srcHeight = volume.dstHeight = volume.Height / 2;
  volume.Height = volume.srcHeight - 3;
  volume.Depth = 2;
  note("a volume", cuMemcpy3D(&volume));
  const bytes arrived = contents_of(gpu, count);
  note("its sum", std::accumulate(arrived.begin(), arrived.end(), 0L));
}

void thresholds() {
  start();
  bytes host = random_bytes(2 * mib);
  const CUdeviceptr gpu = allocate(host.size());
  for (const std::size_t count : {2 * mib, 2 * mib - 1, mib, mib - 1}) {
    must(cuMemcpyHtoD(gpu, host.data(), count));
    must(cuMemcpyDtoH(host.data(), gpu, count));
  }
  expect(host == random_bytes(2 * mib), "round trips");
}

void ordering() {
  start();
  const CUdeviceptr gpu = allocate(size);
  CUstream stream = new_stream();
  unsigned char value = 0;
  const auto after_late_write = [&](CUstream on, const auto& download) {
    // The delay stands for slow work, and the test passes whatever its length.
    must(cuLaunchHostFunc(on, [](void*) { std::this_thread::sleep_for(100ms); }, nullptr));
    must(cuMemsetD8Async(gpu, ++value, size, on));
    bytes back(size);
    must(download(back.data(), gpu, size));
    must(cuStreamSynchronize(on));
    expect(back == bytes(size, value), "the order of a stream");
  };
  round_trip();
  after_late_write(CU_STREAM_LEGACY, cuMemcpyDtoH);
  after_late_write(CU_STREAM_PER_THREAD, cuMemcpyDtoH_v2_ptds);
  after_late_write(CU_STREAM_PER_THREAD, from_look_up<decltype(cuMemcpyDtoH)>("cuMemcpyDtoH", 2));
  after_late_write(stream, [&](auto... all) { return cuMemcpyDtoHAsync(all..., stream); });
}

void gates() {
  start();
  const bytes sent = random_bytes(16 * mib);
  const CUdeviceptr gpu = allocate(sent.size());
  CUstream gated = new_stream();
  CUstream other = new_stream();
  note("a first copy passes another stream", returns_before(gated, [&] {
         must(cuMemcpyHtoDAsync(gpu, sent.data(), sent.size(), other));
       }));
  for (const std::size_t count : {mib, 16 * mib}) {
    note(std::to_string(count) + " bytes are queued without a wait",
         returns_before(gated, [&] { must(cuMemcpyHtoDAsync(gpu, sent.data(), count, gated)); }));
  }
}

void errors() {
  CUcontext context = start();
  round_trip();
  bytes host = random_bytes(4 * mib);
  const CUdeviceptr gpu = allocate(2 * mib);
  must(cuMemsetD8Async(gpu, 7, 2 * mib, nullptr));
  note("past the allocation", cuMemcpyHtoD(gpu, host.data(), 2 * mib + 1));
  note("to null", cuMemcpyHtoD(0, host.data(), mib));
  note("to the host", cuMemcpyHtoD(reinterpret_cast<CUdeviceptr>(&host[mib]), host.data(), mib));
  const CUDA_MEMCPY2D overlapping = rows_between(host, gpu, true, 1024, 2048, 512);
  note("a short pitch", cuMemcpy2D(&overlapping));
  must(cuCtxSetCurrent(nullptr));
  note("no context", cuMemcpyHtoD(gpu, host.data(), mib));
  must(cuCtxSetCurrent(context));
  expect(contents_of(gpu, 2 * mib) == bytes(2 * mib, 7), "a refused copy wrote");
}

void capture() {
  start();
  const bytes sent = random_bytes(size);
  const CUdeviceptr gpu = allocate(size);
  CUstream captured = new_stream();
  CUstream other = new_stream();
  must(cuMemsetD8Async(gpu, 7, size, nullptr));
  CUgraph graph = nullptr;
  must(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
  note("captured", cuMemcpyHtoDAsync(gpu, sent.data(), size, captured));
  note("ended", cuStreamEndCapture(captured, &graph));
  expect(contents_of(gpu, size) == bytes(size, 7), "a captured copy ran");
  must(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
  note("beside a capture", cuMemcpyHtoDAsync(gpu, sent.data(), size, other));
  note("ended", cuStreamEndCapture(captured, &graph));
}

void threads() {
  start();
  std::vector<std::jthread> all(6);
  for (unsigned seed = 0; seed < all.size(); ++seed) {
    all[seed] = in_this_context([=] { round_trip(seed); });
  }
}

void children() {
  start();
  round_trip();
  const bytes sent(size);
  const CUdeviceptr gpu = allocate(size);
  for (const bool execs : {false, true}) {
    if (fork() == 0) {
      if (execs) {
        execl("/proc/self/exe", "guest", "once", nullptr);
      }
      _exit(cuMemcpyHtoD(gpu, sent.data(), size));
    }
    int status = 0;
    wait(&status);
    note(execs ? "after exec" : "after fork", status);
  }
  round_trip();
}

void quiet() {
  start();
  bytes host = random_bytes(size);
  const CUdeviceptr gpu = allocate(size);
  must(cuMemcpyHtoD(gpu, host.data(), 1000));
  must(cuMemHostRegister(host.data(), size, 0));
  must(cuMemcpyHtoD(gpu, host.data(), size));
  must(cuMemHostUnregister(host.data()));
  std::ifstream maps("/proc/self/maps");
  const std::string mapped{std::istreambuf_iterator<char>(maps), {}};
  note("the engine is loaded", mapped.find("libferry-run") != std::string::npos);
}

}  // namespace

int run(int count, char** words) {
  const auto started = [](void (*work)()) {
    return [work] {
      start();
      work();
    };
  };
  return run_named({{"once", started([] { round_trip(); })},
                    {"entries", entries},
                    {"rows", rows},
                    {"requests", requests},
                    {"thresholds", thresholds},
                    {"ordering", ordering},
                    {"gates", gates},
                    {"errors", errors},
                    {"capture", capture},
                    {"contexts", started(copy_in_short_lived_contexts)},
                    {"green", started(copy_in_a_green_context)},
                    {"foreign", started(copy_across_contexts)},
                    {"crowd", started(copy_in_many_contexts)},
                    {"threads", threads},
                    {"children", children},
                    {"quiet", quiet},
                    {"parent", [] { note("has a parent", getppid() > 0); }},
                    {"waste", started(wasteful_calls)},
                    {"allocations", started(wasteful_allocations)},
                    {"constructor", started(copy_in_a_constructor)},
                    {"cancelled", started(copy_while_cancelled)},
                    {"handover", started(hand_over_a_pinned_block)},
                    {"writes", started(write_during_downloads)},
                    {"waiting-copy", started(work_beside_a_waiting_copy)},
                    {"value-write", started(write_value_behind_a_waiting_copy)},
                    {"captures", started(capture_beside_copies)},
                    {"late-capture", started(capture_between_waiting_copies)},
                    {"waiting-calls", started(copy_beside_waiting_calls)},
                    {"work-calls", started(race_every_work_call)},
                    {"die", [] { _exit(3); }}},
                   count, words);
}

}  // namespace guest

int main(int count, char** words) { return guest::run(count, words); }
