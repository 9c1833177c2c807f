// libFuzzer's entry for every parser. Any outcome but a result or a `ferry::error` is a finding.
#include "io/formats.hpp"
#include "report/compare.hpp"
#include "report/host_list.hpp"
#include "report/page.hpp"
#include "results/csv.hpp"
#include "results/json_io.hpp"
#include "system/byte_size.hpp"

#include <ferry/error.hpp>

#include <sys/mman.h>

#include <cstdlib>

namespace {

using namespace ferry;

void unless_refused(const auto& parse) {
  try {
    parse();
  } catch (const error&) {  // NOLINT(bugprone-empty-catch)
  }
}

/// Every element must lie within the file.
void check_arrays(const std::string& path, std::ptrdiff_t size) {
  for (const detail::stored_array& each : detail::read_contents(path).arrays) {
    const detail::owned_layout elements = each.as_source().elements;
    const std::ptrdiff_t offset = each.offset;
    if (elements.bytes() > 0 && (offset < 0 || elements.bytes() > size - offset)) {
      std::abort();
    }
  }
}

void use_results(const std::string& path) {
  const std::vector files(2, tools::read_results(path));
  const tools::cluster_view cluster = tools::survey_cluster(files, {});
  static_cast<void>(tools::report_page(files, cluster, tools::reach_verdict(files, cluster)));
  static_cast<void>(tools::to_csv(files));
  static_cast<void>(tools::compare(files[0], files[1], 0).text());
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  const detail::descriptor file(memfd_create("input", 0));
  const ssize_t written = write(file.get(), data, size);
  unless_refused([&] { check_arrays(file.path(), written); });
  unless_refused([&] { use_results(file.path()); });
  unless_refused([&] { static_cast<void>(detail::parse_byte_size({data, size}, "size")); });
  if (size < 40) {
    unless_refused([&] { static_cast<void>(tools::parse_hosts({data, size})); });
  }
  return 0;
}
