// Races a download with every call that `ferry run` holds back, found in each of the three ways to
// an entry point. It needs the real driver, since the stand-in has few of these calls.
#include "guests/driver_calls.hpp"
#include "guests/raced_download.hpp"

#include <cudaTypedefs.h>

#include <cstdint>
#include <numeric>
#include <type_traits>

namespace guest {

#if CUDA_VERSION >= 13000
namespace {

constexpr const char* storing_kernel = R"(
  .version 7.0
  .target sm_75
  .address_size 64
  .visible .entry store(.param .u64 where) {
    .reg .b64 address;
    .reg .b32 thread;
    ld.param.u64 address, [where];
    mov.u32 thread, %tid.x;
    red.global.add.u32 [address], thread;
    ret;
  })";

bytes counting_from(unsigned char first) {
  bytes made(raced_window);
  std::iota(made.begin(), made.end(), first);
  return made;
}

void fill_array(CUarray array, const bytes& with) {
  must(from_library<decltype(cuMemcpyHtoA)>("cuMemcpyHtoA_v2")(array, 0, with.data(), with.size()));
}

CUarray new_array(const bytes& contents) {
  const CUDA_ARRAY_DESCRIPTOR shape{contents.size(), 0, CU_AD_FORMAT_UNSIGNED_INT8, 1};
  CUarray array = nullptr;
  must(from_library<decltype(cuArrayCreate)>("cuArrayCreate_v2")(&array, &shape));
  fill_array(array, contents);
  return array;
}

/// What the calls work on. Each changes the window, the array or the pinned bytes.
struct fixture {
  CUdeviceptr downloaded = allocate(raced_bytes);
  CUdeviceptr window = downloaded + raced_bytes - raced_window;
  CUdeviceptr source = allocate(raced_window);
  CUarray array = new_array(counting_from(50));
  CUarray source_array = new_array(counting_from(100));
  void* pinned = nullptr;
  CUstream own = new_stream();
  CUstream blocking = new_stream(CU_STREAM_DEFAULT);
  CUcontext context = nullptr;

  fixture() {
    must(cuCtxGetCurrent(&context));
    must(cuMemAllocHost(&pinned, raced_window));
    must(cuMemcpyHtoD(source, counting_from(150).data(), raced_window));
  }

  void reset() const {
    must(cuMemsetD8Async(downloaded, 1, raced_bytes, nullptr));
    fill_array(array, counting_from(50));
    std::ranges::copy(counting_from(200), static_cast<unsigned char*>(pinned));
    must(cuCtxSynchronize());
  }

  [[nodiscard]] std::string state() const {
    must(cuCtxSynchronize());
    std::string all(2 * raced_window, 0);
    must(cuMemcpyDtoH(all.data(), window, raced_window));
    must(from_library<decltype(cuMemcpyAtoH)>("cuMemcpyAtoH_v2")(&all[raced_window], array, 0,
                                                                 raced_window));
    return all.append(static_cast<char*>(pinned), raced_window);
  }
};

struct entry_name {
  std::string name;
  std::string version;
  int since;
  bool takes_stream;
};

void race(const fixture& with, CUstream reader, const std::string& symbol,
          const std::function<CUresult()>& call) {
  with.reset();
  const std::string before = with.state();
  CUresult status = CUDA_SUCCESS;
  const bool held_back = expect_to_come_after(
      // A pageable download is complete on return, and synchronising could invalidate a capture.
      [&](unsigned char* back) {
        must(cuMemcpyDtoHAsync(back, with.downloaded, raced_bytes, reader));
      },
      with_this_context([&] { status = call(); }));
  CUgraph graph = nullptr;
  const bool captured = cuStreamEndCapture(with.own, &graph) == CUDA_SUCCESS;
  const std::string after = with.state();
  note(symbol + " returns", status);
  note("leaves", static_cast<long>(std::hash<std::string>()(after)));
  if (status == CUDA_SUCCESS) {
    expect(captured || after != before, "the call did nothing");
    note("is held back", held_back);
  }
}

void race_each_way(const fixture& with, const entry_name& entry,
                   const std::function<CUresult(void*)>& call) {
  for (const bool per_thread : {false, true}) {
    const char* suffix = entry.takes_stream ? "_ptsz" : "_ptds";
    const std::string symbol = entry.name + entry.version + (per_thread ? suffix : "");
    // Only the legacy stream is ordered with a blocking one, and with a thread's own.
    CUstream beside_stream_0 = per_thread ? CU_STREAM_LEGACY : with.blocking;
    for (void* found : {dlsym(RTLD_DEFAULT, symbol.c_str()), from_library<void>(symbol.c_str()),
                        from_look_up<void>(entry.name.c_str(), per_thread ? 2 : 0, entry.since)}) {
      expect(found != nullptr, symbol.c_str());
      race(with, entry.takes_stream ? with.own : beside_stream_0, symbol,
           [&] { return call(found); });
    }
  }
}

template <class Entry, class... Args>
void race_with(const fixture& with, const char* name, const char* version, int since,
               Args... args) {
  constexpr bool takes_stream =
      ((std::is_same_v<Args, CUstream> || std::is_same_v<Args, CUlaunchConfig*>) || ...);
  race_each_way(with, {name, version, since, takes_stream},
                [&](void* entry) { return reinterpret_cast<Entry>(entry)(args...); });
}

#define FERRY_RACE(name, version, since, ...) \
  race_with<PFN_##name##_v##since>(with, #name, #version, since, __VA_ARGS__)

void launches(const fixture& with) {
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  must(from_library<decltype(cuModuleLoadData)>("cuModuleLoadData")(&module, storing_kernel));
  must(
      from_library<decltype(cuModuleGetFunction)>("cuModuleGetFunction")(&kernel, module, "store"));
  CUdeviceptr where = with.window;
  void* argument = &where;
  FERRY_RACE(cuLaunchKernel, , 4000, kernel, 2, 3, 5, 7, 4, 1, 0, with.own, &argument, nullptr);
  FERRY_RACE(cuLaunchCooperativeKernel, , 9000, kernel, 2, 3, 1, 7, 4, 1, 0, with.own, &argument);
  CUlaunchConfig how{2, 3, 5, 7, 4, 1, 0, with.own, nullptr, 0};
  FERRY_RACE(cuLaunchKernelEx, , 11060, &how, kernel, &argument, nullptr);

  CUgraph captured = nullptr;
  CUgraphExec graph = nullptr;
  must(cuStreamBeginCapture(with.own, CU_STREAM_CAPTURE_MODE_GLOBAL));
  must(cuMemsetD8Async(with.window, 2, raced_window, with.own));
  must(cuStreamEndCapture(with.own, &captured));
  must(from_library<decltype(cuGraphInstantiate)>("cuGraphInstantiateWithFlags")(&graph, captured,
                                                                                 0));
  FERRY_RACE(cuGraphLaunch, , 10000, graph, with.own);

  constexpr CUhostFn mark = [](void* data) { *static_cast<char*>(data) = 2; };
  constexpr CUstreamCallback call_back = [](CUstream, CUresult, void* data) { mark(data); };
  FERRY_RACE(cuLaunchHostFunc, , 10000, with.own, mark, with.pinned);
  FERRY_RACE(cuStreamAddCallback, , 5000, with.own, call_back, with.pinned, 0);
}

void captures(const fixture& with) {
  constexpr CUstreamCaptureMode any_thread = CU_STREAM_CAPTURE_MODE_RELAXED;
  CUgraph graph = nullptr;
  must(from_library<decltype(cuGraphCreate)>("cuGraphCreate")(&graph, 0));
  FERRY_RACE(cuStreamBeginCapture, _v2, 10010, with.own, any_thread);
  FERRY_RACE(cuStreamBeginCaptureToGraph, , 12030, with.own, graph, nullptr, nullptr, 0,
             any_thread);
}

void fills(const fixture& with) {
  constexpr std::uint8_t byte = 0x82;
  constexpr std::uint16_t half = 0x8283;
  constexpr std::uint32_t word = 0x82838485;
  FERRY_RACE(cuMemsetD8, _v2, 3020, with.window, byte, 5);
  FERRY_RACE(cuMemsetD16, _v2, 3020, with.window, half, 5);
  FERRY_RACE(cuMemsetD32, _v2, 3020, with.window, word, 5);
  FERRY_RACE(cuMemsetD8Async, , 3020, with.window, byte, 5, with.own);
  FERRY_RACE(cuMemsetD16Async, , 3020, with.window, half, 5, with.own);
  FERRY_RACE(cuMemsetD32Async, , 3020, with.window, word, 5, with.own);
  FERRY_RACE(cuMemsetD2D8, _v2, 3020, with.window, 16, byte, 3, 2);
  FERRY_RACE(cuMemsetD2D16, _v2, 3020, with.window, 16, half, 3, 2);
  FERRY_RACE(cuMemsetD2D32, _v2, 3020, with.window, 16, word, 3, 2);
  FERRY_RACE(cuMemsetD2D8Async, , 3020, with.window, 16, byte, 3, 2, with.own);
  FERRY_RACE(cuMemsetD2D16Async, , 3020, with.window, 16, half, 3, 2, with.own);
  FERRY_RACE(cuMemsetD2D32Async, , 3020, with.window, 16, word, 3, 2, with.own);
}

void array_copies(const fixture& with) {
  FERRY_RACE(cuMemcpyAtoD, _v2, 3020, with.window, with.source_array, 4, 12);
  FERRY_RACE(cuMemcpyDtoA, _v2, 3020, with.array, 4, with.source, 12);
  FERRY_RACE(cuMemcpyAtoA, _v2, 3020, with.array, 4, with.source_array, 8, 12);
  FERRY_RACE(cuMemcpyHtoA, _v2, 3020, with.array, 4, with.pinned, 12);
  FERRY_RACE(cuMemcpyAtoH, _v2, 3020, with.pinned, with.source_array, 4, 12);
  FERRY_RACE(cuMemcpyHtoAAsync, _v2, 3020, with.array, 4, with.pinned, 12, with.own);
  FERRY_RACE(cuMemcpyAtoHAsync, _v2, 3020, with.pinned, with.source_array, 4, 12, with.own);
}

void device_copies(const fixture& with) {
  FERRY_RACE(cuMemcpyDtoD, _v2, 3020, with.window, with.source, 13);
  FERRY_RACE(cuMemcpyDtoDAsync, _v2, 3020, with.window, with.source, 13, with.own);
  FERRY_RACE(cuMemcpyPeer, , 4000, with.window, with.context, with.source, with.context, 13);
  FERRY_RACE(cuMemcpyPeerAsync, , 4000, with.window, with.context, with.source, with.context, 13,
             with.own);
  CUDA_MEMCPY3D_PEER volume{};
  volume.srcMemoryType = volume.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  volume.srcContext = volume.dstContext = with.context;
  volume.srcDevice = with.source;
  volume.dstDevice = with.window;
  volume.WidthInBytes = 3;
  volume.srcPitch = volume.dstPitch = 8;
  volume.Height = volume.srcHeight = volume.dstHeight = volume.Depth = 2;
  FERRY_RACE(cuMemcpy3DPeer, , 4000, &volume);
  FERRY_RACE(cuMemcpy3DPeerAsync, , 4000, &volume, with.own);
}

void batches(const fixture& with) {
  CUdeviceptr dst = with.window;
  CUdeviceptr src = with.source;
  std::size_t count = 13;
  std::size_t first = 0;
  std::size_t failed = 0;
  CUmemcpyAttributes hints{};
  hints.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  FERRY_RACE(cuMemcpyBatchAsync, _v2, 13000, &dst, &src, &count, 1, &hints, &first, 1, with.own);
  FERRY_RACE(cuMemcpyBatchAsync, , 12080, &dst, &src, &count, 1, &hints, &first, 1, &failed,
             with.own);

  CUDA_MEMCPY3D_BATCH_OP volume{};
  volume.src.type = volume.dst.type = CU_MEMCPY_OPERAND_TYPE_POINTER;
  volume.src.op.ptr.ptr = src;
  volume.dst.op.ptr.ptr = dst;
  volume.extent = {3, 2, 2};
  volume.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  FERRY_RACE(cuMemcpy3DBatchAsync, _v2, 13000, 1, &volume, 0, with.own);
  FERRY_RACE(cuMemcpy3DBatchAsync, , 12080, 1, &volume, &failed, 0, with.own);

  // Few GPUs decompress, so this request is one that all refuse.
  CUmemDecompressParams nothing{};
  FERRY_RACE(cuMemBatchDecompressAsync, , 12060, &nothing, 1, 0, &failed, with.own);
}

}  // namespace

void race_every_work_call() {
  const fixture with;
  for (const auto& calls : {launches, captures, fills, array_copies, device_copies, batches}) {
    calls(with);
  }
}
#else
void race_every_work_call() { skip("needs CUDA 13"); }
#endif

}  // namespace guest
