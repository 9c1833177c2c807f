#include "bench/verification.hpp"

#include "results/figures.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

namespace ferry::tools {
namespace {

/// The outcomes of one case, over all its sizes and directions.
struct case_tally {
  std::string suite;
  std::string name;
  int right = 0;
  int wrong = 0;
  std::string why_skipped = {};
};

std::vector<case_tally> tally_cases(std::span<const row> rows) {
  std::vector<case_tally> cases;
  for (const row& each : rows) {
    // A row without bytes is a reading, such as the idle CPU use, and checks nothing.
    if (each.bytes == 0 && !each.skipped) {
      continue;
    }
    auto tally = std::ranges::find_if(cases, [&](const case_tally& known) {
      return known.suite == each.suite && known.name == each.name;
    });
    if (tally == cases.end()) {
      tally = cases.insert(tally, {each.suite, each.name});
    }
    if (each.skipped) {
      tally->why_skipped = *each.skipped;
    } else {
      ++(each.wrong() ? tally->wrong : tally->right);
    }
  }
  return cases;
}

std::string outcome_of(const case_tally& tally) {
  const int checks = tally.right + tally.wrong;
  if (tally.wrong > 0) {
    return fmt::format("WRONG BYTES in {} of {}", tally.wrong, checks);
  }
  if (checks == 0) {
    return "skipped: " + tally.why_skipped;
  }
  return fmt::format("{} verified{}", checks,
                     tally.why_skipped.empty() ? "" : "; others skipped: " + tally.why_skipped);
}

}  // namespace

std::string format_verification(std::span<const row> rows) {
  text_table table;
  int right = 0;
  int checks = 0;
  for (const case_tally& tally : tally_cases(rows)) {
    table.push_back({tally.suite, tally.name, outcome_of(tally)});
    right += tally.right;
    checks += tally.right + tally.wrong;
  }
  const std::string verdict =
      checks == 0 ? "Nothing could be verified on the host back end, which simulates a GPU."
                  : fmt::format(
                        "{} of {} checks gave the right bytes on the host back end, which "
                        "simulates a GPU.",
                        right, checks);
  return fmt::format(
      "{}\n"
      "For real figures, run this on a machine with an NVIDIA GPU, with FERRY_BACKEND unset.\n"
      "If this machine has one, `ferry doctor` says why it is not in use.\n\n"
      "{}\n"
      "The timings are a CPU's, so they are not shown; --json and --csv record them.\n",
      verdict, format_table(table, 3));
}

}  // namespace ferry::tools
