#include "doctor/survey.hpp"

#include "backend/backend.hpp"
#include "bench/copy_cases.hpp"
#include "bench/probe_runner.hpp"
#include "doctor/other_load.hpp"
#include "doctor/rules.hpp"
#include "machine/machine.hpp"
#include "results/figures.hpp"

#include <ferry/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <thread>

namespace ferry::tools {
namespace {

using detail::active_backend;

std::size_t copy_size() { return (on_host_backend() ? 16 : 128) * detail::mib; }

double rate_of(const result& measured) {
  if (!measured.verified) {
    throw error(
        fmt::format("The bytes of a test came out wrong ({})", label_of(measured.as_row())));
  }
  return measured.figure();
}

void measure_link(bench_run& run, arena_pair& pageable, gpu_facts& gpu) {
  const std::size_t bytes = copy_size();
  arena_pair pinned(memory_kind::pinned, bytes);
  arena_pair device(memory_kind::device, bytes);
  for (const bool up : {true, false}) {
    const std::array cases{cuda_copy_case("pinned", endpoints_for(up, pinned, device), bytes),
                           ferry_copy_case("ferry", endpoints_for(up, pageable, device), bytes)};
    const std::vector<result> results =
        run.measure({"cold", direction_name(up), bytes}, cases, run.repeat(15, 3));
    (up ? gpu.pinned_up : gpu.pinned_down) = rate_of(results[0]);
    (up ? gpu.ferry_up : gpu.ferry_down) = rate_of(results[1]);
  }
  for (int load = 0; load < run.repeat(40, 1); ++load) {
    active_backend().copy(pinned.source.data(), device.destination.data(), bytes, cudaStreamLegacy);
  }
  gpu.link = read_link(gpu.device);
  active_backend().synchronize(cudaStreamLegacy);
}

void measure_memory(bench_run& run, gpu_facts& gpu) {
  probe_runner probe(run.repeat(9, 1));
  const device_array<std::byte> table = probe_runner::large_table();
  probe.warm_up();
  const bandwidth_samples reads =
      probe.read_once(probes::access_path::uncached, table.data(), table.size(), 16);
  gpu.memory_rate =
      rate_of(run.record("global", {"coalesced", "device", 0, figure_scale::bandwidth(reads.bytes)},
                         reads.seconds, reads.verified));
  // With a smaller table, launch overhead is too large a share to compare with the rated speed.
  if (const double rated = probe_runner::rated_memory_rate();
      rated > 0 && table.size() >= detail::gib) {
    gpu.rated_memory_rate = rated;
  }
}

gpu_facts read_gpu(int device) {
  const detail::device_properties& card = active_backend().properties(device);
  return {.device = device,
          .name = card.name,
          .allowed_cpus_near = detail::allowed_cpus_near(card.pci_address)};
}

void measure_gpu(bench_run& run, gpu_facts& gpu, machine_facts& machine) {
  try {
    active_backend().set_device(gpu.device);
    arena_pair pageable(memory_kind::pageable, copy_size());
    const std::array within_host{
        ferry_copy_case("host memory", {&pageable.source, &pageable.destination}, copy_size())};
    machine.host_copy_rate = std::max<std::optional<double>>(
        machine.host_copy_rate,
        rate_of(
            run.measure({"cold", "none", copy_size()}, within_host, run.repeat(15, 3)).front()));
    measure_link(run, pageable, gpu);
    if (!on_host_backend()) {
      measure_memory(run, gpu);
    }
  } catch (const out_of_memory& failure) {
    run.skip(fmt::format("GPU {}", gpu.device), failure.what());
    gpu.no_room = failure.what();
  } catch (const error& failure) {
    gpu.failure = failure.what();
  }
}

void print_diagnosis(const diagnosis& found, bool simulated) {
  const auto serious = std::ranges::count(found.findings, true, &finding::serious);
  if (found.findings.empty()) {
    fmt::print("{} is healthy.\n", host_name());
  } else {
    fmt::print("{} has {} finding(s), {} of them serious.\n", host_name(), found.findings.size(),
               serious);
  }
  for (const finding& each : found.findings) {
    fmt::print("\n{} {} ({}), costing about {:.0f}%\n  {}\n  {}\n",
               each.serious ? "SERIOUS" : "Warning", each.id, each.subject, 100 * each.cost,
               each.evidence, each.remedy);
  }
  text_table rows{{"", "", "found", "should be"}};
  for (const reading& each : found.readings) {
    rows.push_back({each.subject, each.what, each.found, each.expected});
  }
  fmt::print("\n{}{}\n", simulated ? hardware_note(0) + "\n" : "", format_table(rows, 4));
}

}  // namespace

void examine(std::span<const int> devices, machine_facts machine, result_file& file) {
  const bool simulated = !devices.empty() && on_host_backend();
  machine.visible_gpus = devices.empty() || simulated ? 0 : device_count();
  machine.cpus = detail::count_cpus();
  machine.numa_nodes = detail::numa_nodes().size();
  machine.huge_page_mode = huge_page_mode();
  std::ranges::transform(devices, std::back_inserter(machine.gpus), read_gpu);
  // This comes before the doctor has a context on any GPU, or it would count itself.
  sample_other_load(
      machine.gpus,
      [](int device) { return nvml::load_of(active_backend().properties(device).pci_address); },
      [](std::chrono::milliseconds time) { std::this_thread::sleep_for(time); });
  for (gpu_facts& gpu : machine.gpus) {
    bench_run run("doctor", {.device = gpu.device});
    measure_gpu(run, gpu, machine);
    for (row& each : run.rows()) {
      each.device = devices.size() > 1 ? std::optional<std::size_t>(gpu.device) : std::nullopt;
      file.results.push_back(std::move(each));
    }
  }
  // A simulated device is measured, but no GPU's standard applies to it.
  if (simulated) {
    machine.gpus.clear();
  }
  print_diagnosis(file.doctor.emplace(diagnose(machine)), simulated);
}

}  // namespace ferry::tools
