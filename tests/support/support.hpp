#pragma once

#include "backend/host/host_backend.hpp"
#include "engine/active_tuning.hpp"

#include <ferry/error.hpp>
#include <ferry/stream.hpp>

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <future>
#include <initializer_list>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ferry::test {

using bytes = std::vector<std::byte>;
using detail::kib;
using detail::memory_kind;
using detail::mib;

/// Null on a real GPU.
detail::host_backend* simulator();

/// Managed memory is tested on a real GPU only with FERRY_TEST_MANAGED=1.
bool managed_allowed();

#define REQUIRE_SIMULATOR()                \
  if (ferry::test::simulator() == nullptr) \
  GTEST_SKIP() << "needs the host back end"
#define REQUIRE_GPU()                      \
  if (ferry::test::simulator() != nullptr) \
  GTEST_SKIP() << "the host back end cannot run kernels"
#define REQUIRE_MANAGED()              \
  if (!ferry::test::managed_allowed()) \
  GTEST_SKIP() << "needs FERRY_TEST_MANAGED=1"
#define REQUIRE_TWO_DEVICES()    \
  if (ferry::device_count() < 2) \
  GTEST_SKIP() << "needs two devices"

struct location {
  memory_kind kind;
  int device = 0;
};
std::ostream& operator<<(std::ostream& out, const location& where);

/// Every kind of memory that may be tested here, with a second device if there is one.
std::vector<location> all_locations();

bytes random_bytes(std::size_t count, std::uint64_t seed = 1);

// These go straight to the back end, so that ferry's engine does not check itself.
void poke(void* dst, std::span<const std::byte> contents);
bytes peek(const void* src, std::size_t count);

template <class T>
std::vector<T> peek_values(const T* src, std::size_t count) {
  std::vector<T> values(count);
  const bytes raw = peek(src, count * sizeof(T));
  std::ranges::copy(raw, reinterpret_cast<std::byte*>(values.data()));
  return values;
}

/// Compares without printing megabytes.
testing::AssertionResult same(std::span<const std::byte> actual,
                              std::span<const std::byte> expected);

/// Memory of any kind, with known contents.
class block {
 public:
  block(location where, const bytes& contents);

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(memory_->data); }
  [[nodiscard]] std::span<std::byte> span() const { return {data(), size_}; }
  [[nodiscard]] bytes contents() const { return peek(data(), size_); }

 private:
  detail::buffer memory_;
  std::size_t size_;
};

/// Runs `work` on the host in the stream's order.
void on_stream(cudaStream_t stream, std::function<void()> work);

/// The same, after a pause long enough for a missing wait to show.
void later_on_stream(cudaStream_t stream, std::function<void()> work = [] {});

/// Holds a stream back until it is opened or destroyed, or ten seconds have passed.
class gate {
 public:
  explicit gate(cudaStream_t stream);

  void open() { opener_ = {}; }

 private:
  std::promise<void> opener_;
};

/// Captures what `record` queues on `stream`, and returns a function that replays it and waits.
std::function<void()> capture(cudaStream_t stream, const std::function<void()>& record);

/// Sizes so small that a few hundred kilobytes wrap the ring and use the workers.
detail::tuning small_sizes();

/// Gives every call those sizes, while it lives.
class small_engine : detail::scoped_tuning {
 public:
  small_engine() : scoped_tuning(small_sizes()) {}
};

testing::AssertionResult mentions(std::string_view text,
                                  std::initializer_list<std::string_view> words);

/// Whether `action` throws an `Error` whose message has all the `words`.
template <class Error = invalid_argument>
testing::AssertionResult refuses(const std::function<void()>& action,
                                 std::initializer_list<std::string_view> words) {
  try {
    action();
  } catch (const Error& failure) {
    return mentions(failure.what(), words);
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// From `low` to `high`, both included.
inline std::ptrdiff_t between(std::mt19937_64& random, std::ptrdiff_t low, std::ptrdiff_t high) {
  return std::uniform_int_distribution<std::ptrdiff_t>(low, high)(random);
}

template <class Range>
auto one_of(std::mt19937_64& random, const Range& choices) {
  return choices[static_cast<std::size_t>(between(random, 0, std::ssize(choices) - 1))];
}

}  // namespace ferry::test
