#include "system/settings.hpp"

#include "system/byte_size.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <charconv>
#include <cstdlib>
#include <string_view>

namespace ferry::detail {
namespace {

[[noreturn]] void refuse(std::string_view name, std::string_view value, std::string_view allowed) {
  throw invalid_argument(fmt::format("{}: '{}' is not valid; use {}", name, value, allowed));
}

struct leading_number {
  int value = 0;
  bool is_all = false;
};

leading_number read_number(std::string_view text) {
  leading_number number;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), number.value);
  number.is_all = failure == std::errc() && end == text.data() + text.size();
  return number;
}

}  // namespace

settings read_settings(const environment& lookup) {
  const auto get = [&](const char* name) {
    const char* value = lookup(name);
    return std::string_view(value == nullptr ? "" : value);
  };
  settings read;
  if (const auto text = get("FERRY_BACKEND"); !text.empty()) {
    if (text != "cuda" && text != "host") {
      refuse("FERRY_BACKEND", text, "cuda or host");
    }
    read.backend = text == "cuda" ? backend_kind::cuda : backend_kind::host;
  }
  if (const auto text = get("FERRY_THREADS"); !text.empty()) {
    const leading_number threads = read_number(text);
    if (!threads.is_all || threads.value < 1 || threads.value > most_threads) {
      refuse("FERRY_THREADS", text, fmt::format("a whole number from 1 to {}", most_threads));
    }
    read.threads = threads.value;
  }
  if (const auto text = get("FERRY_PINNED_LIMIT"); !text.empty()) {
    read.pinned_limit = parse_byte_size(text, "FERRY_PINNED_LIMIT");
  }
  if (const auto text = get("FERRY_LOG"); !text.empty()) {
    if (text != "0" && text != "1") {
      refuse("FERRY_LOG", text, "1 or 0");
    }
    read.log = text == "1";
  }
  // These belong to torchrun, Open MPI, MPICH, MVAPICH and Slurm, so a bad one is passed over.
  // Slurm writes "4(x2),3"; its first number will do.
  for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                           "MV2_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"}) {
    if (const int ranks = read_number(get(name)).value; ranks > 0) {
      read.local_ranks = ranks;
      break;
    }
  }
  return read;
}

const settings& current_settings() {
  static const settings read = read_settings([](const char* name) { return std::getenv(name); });
  return read;
}

}  // namespace ferry::detail
