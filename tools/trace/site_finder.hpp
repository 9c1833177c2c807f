#pragma once

#include "trace/recording.hpp"

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace ferry::tools {

/// Notes where the calling thread is. One thread at a time may use it.
class site_finder {
 public:
  explicit site_finder(recording& into);

  /// Reading Python's stack takes as long as a small copy, so only a `large` call always has it.
  [[nodiscard]] std::uint16_t here(bool large);

 private:
  /// Empty for an address within CUDA's libraries or ferry's own.
  [[nodiscard]] std::optional<recording::frame> frame_at(void* address);
  [[nodiscard]] std::optional<recording::frame> look_up(void* address);

  recording& into_;
  std::unordered_map<void*, std::optional<recording::frame>> frames_;
  std::map<std::string, std::uint16_t> modules_;
  std::map<std::pair<std::vector<void*>, std::string>, std::uint16_t> sites_;
};

/// Truncates `text` to fit a recording's fixed-size field.
[[nodiscard]] recording::text text_of(std::string_view text);

}  // namespace ferry::tools
