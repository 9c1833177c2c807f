#include "support/support.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <thread>

namespace ferry::test {

using namespace std::chrono_literals;
using detail::active_backend;

detail::host_backend* simulator() { return dynamic_cast<detail::host_backend*>(&active_backend()); }

bool managed_allowed() {
  const char* asked = std::getenv("FERRY_TEST_MANAGED");
  return simulator() != nullptr || (asked != nullptr && std::string_view(asked) == "1");
}

std::ostream& operator<<(std::ostream& out, const location& where) {
  constexpr std::array names{"pageable", "pinned", "device", "managed"};
  return out << names.at(static_cast<std::size_t>(where.kind)) << where.device;
}

std::vector<location> all_locations() {
  std::vector<location> all{{memory_kind::pageable}, {memory_kind::pinned}, {memory_kind::device}};
  if (managed_allowed()) {
    all.push_back({memory_kind::managed});
  }
  if (device_count() > 1) {
    all.push_back({memory_kind::device, 1});
  }
  return all;
}

// No other thread has this memory yet, and checking each word would dominate the sanitizers' runs.
[[gnu::no_sanitize("address", "thread", "undefined")]] bytes random_bytes(std::size_t count,
                                                                          std::uint64_t seed) {
  using word [[gnu::may_alias]] = std::uint64_t;
  bytes made(count);
  std::byte* data = made.data();
  std::uint64_t state = (seed + 1) * 0x9e3779b97f4a7c15U;
  for (std::size_t at = 0; at < count; at += sizeof state) {
    state ^= state << 13U;
    state ^= state >> 7U;
    state ^= state << 17U;
    if (count - at >= sizeof state) {
      *reinterpret_cast<word*>(data + at) = state;
    } else {
      std::memcpy(data + at, &state, count - at);
    }
  }
  return made;
}

namespace {

void copy_unordered(const void* src, void* dst, std::size_t count) {
  const auto on_device = [](const void* data) {
    return active_backend().locate(data).kind == memory_kind::device;
  };
  if (count == 0) {
    return;
  }
  if (!on_device(src) && !on_device(dst)) {
    std::memcpy(dst, src, count);
    return;
  }
  // A stream of its own waits for nothing, and so hides no missing wait.
  const stream aside;
  active_backend().copy(src, dst, count, aside);
  aside.synchronize();
}

}  // namespace

void poke(void* dst, std::span<const std::byte> contents) {
  copy_unordered(contents.data(), dst, contents.size());
}

bytes peek(const void* src, std::size_t count) {
  bytes contents(count);
  copy_unordered(src, contents.data(), count);
  return contents;
}

testing::AssertionResult same(std::span<const std::byte> actual,
                              std::span<const std::byte> expected) {
  if (actual.size() == expected.size() &&
      (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << actual.size() << " and " << expected.size() << " bytes first differ at "
         << std::ranges::mismatch(actual, expected).in1 - actual.begin();
}

block::block(location where, const bytes& contents)
    : memory_(detail::allocate(where.kind, contents.size(), {.device = device_id(where.device)})),
      size_(contents.size()) {
  poke(data(), contents);
}

void on_stream(cudaStream_t stream, std::function<void()> work) {
  if (simulator() != nullptr) {
    simulator()->enqueue(stream, std::move(work));
    return;
  }
  using task = std::function<void()>;
  check(cudaLaunchHostFunc(
      stream, [](void* held) { (*std::unique_ptr<task>(static_cast<task*>(held)))(); },
      new task(std::move(work))));
}

void later_on_stream(cudaStream_t stream, std::function<void()> work) {
  on_stream(stream, [work = std::move(work)] {
    std::this_thread::sleep_for(20ms);
    work();
  });
}

gate::gate(cudaStream_t stream) {
  on_stream(stream, [opened = opener_.get_future().share()] { opened.wait_for(10s); });
}

std::function<void()> capture(cudaStream_t stream, const std::function<void()>& record) {
  if (simulator() != nullptr) {
    const auto queue = simulator()->queue_of(stream);
    queue->begin_capture();
    record();
    return [queue, tasks = queue->end_capture()] {
      std::ranges::for_each(tasks, [&](const auto& task) { queue->push(task); });
      queue->end().wait();
    };
  }
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  record();
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(stream, &graph));
  cudaGraphExec_t runnable = nullptr;
  check(cudaGraphInstantiate(&runnable, graph));
  check(cudaGraphDestroy(graph));
  return [stream, held = std::shared_ptr<CUgraphExec_st>(runnable, cudaGraphExecDestroy)] {
    check(cudaGraphLaunch(held.get(), stream));
    check(cudaStreamSynchronize(stream));
  };
}

detail::tuning small_sizes() {
  detail::tuning limits;
  limits.smallest_staged.src = limits.smallest_staged.dst = limits.largest_upload_task = 2 * kib;
  limits.smallest_task = limits.largest_demoted_task = kib;
  limits.demoted_window = 32 * kib;
  limits.largest_task = limits.bytes_per_thread = limits.smallest_dma = 4 * kib;
  limits.largest_dma = limits.smallest_piece_with_own_dma = 16 * kib;
  limits.download_tail = limits.smallest_chunk = 16 * kib;
  limits.streamed_head = limits.streamed_tail = limits.dma_with_few_threads = 8 * kib;
  limits.coded_chunk = 64 * kib;
  limits.fewest_threads_for_cached_upload = 2;
  limits.lean_download_threads = 1;
  limits.upload_window = limits.download_window = limits.smallest_cached_upload =
      limits.smallest_streamed_destination = 64 * kib;
  return limits;
}

testing::AssertionResult mentions(std::string_view text,
                                  std::initializer_list<std::string_view> words) {
  for (const std::string_view word : words) {
    if (text.find(word) == std::string_view::npos) {
      return testing::AssertionFailure() << "'" << word << "' is not in: " << text;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace ferry::test
