#pragma once

#include "trace/recording.hpp"

#include <map>
#include <string>
#include <vector>

namespace ferry::tools {

/// Names call sites, with binutils' addr2line where that is installed.
class site_names {
 public:
  /// One for each of the recording's sites.
  [[nodiscard]] std::vector<std::string> of(const recording& process);

 private:
  struct symbol {
    std::string function;
    std::string line;
  };

  void resolve(const std::string& module, const std::vector<std::uint64_t>& offsets);
  [[nodiscard]] std::string native_name(const recording& process, const recording::site& site);

  /// Inlined functions come first.
  std::map<std::pair<std::string, std::uint64_t>, std::vector<symbol>> known_;
};

[[nodiscard]] std::string string_of(const recording::text& text);

}  // namespace ferry::tools
