#include "cli/json_report.hpp"

#include "backend/backend.hpp"
#include "cli/machine.hpp"
#include "memory/workers.hpp"
#include "system/atomic_file.hpp"

#include <nlohmann/json.hpp>

namespace ferry::tools {
namespace {

using json = nlohmann::ordered_json;

json describe_machine(int device) {
  const detail::device_properties& card = detail::active_backend().properties(device);
  return {{"host", host_name()},
          {"gpu", card.name},
          {"uuid", card.uuid},
          {"pci_address", card.pci_address},
          {"driver", driver_version(device)},
          {"link", link_of(device)},
          {"cpu", detail::cpu_model()},
          {"cpus", detail::usable_cpus(detail::count_cpus())},
          {"threads", detail::workers_for(device).threads()}};
}

json describe_result(const result& each) {
  json entry{{"suite", each.suite},
             {"case", each.name},
             {"variant", each.work.variant},
             {"direction", each.work.direction},
             {"bytes", each.work.bytes}};
  if (!each.skipped.empty()) {
    entry["skipped"] = each.skipped;
    return entry;
  }
  const spread figures = each.figures();
  entry.update({{"unit", each.work.scale.unit},
                {"median", figures.median},
                {"min", figures.min},
                {"max", figures.max},
                {"samples", each.samples.size()},
                {"verified", each.verified}});
  return entry;
}

}  // namespace

void write_report(const std::filesystem::path& path, int device, std::span<const result> results) {
  json report{{"schema", 1},
              {"backend", on_host_backend() ? "host" : "cuda"},
              {"version", version()},
              {"build", FERRY_BUILD_TYPE},
              {"machine", describe_machine(device)},
              {"results", json::array()}};
  if (on_host_backend()) {
    report["note"] = hardware_note(device);
  }
  for (const result& each : results) {
    report["results"].push_back(describe_result(each));
  }
  const std::string text = report.dump(1, ' ', false, json::error_handler_t::replace) + "\n";
  detail::atomic_file file(path);
  file.append(std::as_bytes(std::span(text)));
  file.commit();
}

}  // namespace ferry::tools
