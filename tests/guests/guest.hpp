#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

// A guest is a program that the tests run under `ferry run` or `ferry trace`. It knows nothing of
// ferry, and prints what it can observe, which `ferry run` must not change.
namespace guest {

using bytes = std::vector<unsigned char>;
inline constexpr std::size_t mib = 1 << 20;

inline bytes random_bytes(std::size_t count, unsigned seed = 1) {
  bytes made(count);
  // The data repeats with a prime period, so a misplaced chunk cannot match by accident.
  std::generate_n(made.begin(), std::min<std::size_t>(count, 65521), std::mt19937(seed));
  for (std::size_t done = 65521; done < count; done *= 2) {
    std::copy_n(made.data(), std::min(done, count - done), made.data() + done);
  }
  return made;
}

inline void note(const std::string& what, long value) {
  std::printf("%s: %ld\n", what.c_str(), value);
  static_cast<void>(std::fflush(stdout));
}

inline void expect(bool right, const char* what) {
  if (!right) {
    std::printf("WRONG: %s\n", what);
    std::exit(1);
  }
}

[[noreturn]] inline void skip(const char* why) {
  std::printf("%s\n", why);
  std::exit(77);
}

template <class Status>
void must(Status status, int line = __builtin_LINE()) {
  if (status != Status()) {
    note("FAILED at line " + std::to_string(line), status);
    std::exit(1);
  }
}

inline int run_named(const std::map<std::string, std::function<void()>>& scenarios, int count,
                     char** words) {
  for (int word = 1; word < count; ++word) {
    scenarios.at(words[word])();
  }
  return 0;
}

}  // namespace guest
