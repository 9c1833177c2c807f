#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

// What `--json` stores. Every later release reads these files, so a field may be added, but never
// renamed or given another meaning. Each `fields` lists a record's names for reader and writer.
namespace ferry::tools {

inline constexpr std::size_t result_schema = 1;

struct machine_identity {
  std::string host, gpu, uuid, pci_address, driver, link, cpu;
  std::optional<std::size_t> cpus, threads, device, rank;

  static void fields(auto& self, auto&& field) {
    field("host", self.host);
    field("gpu", self.gpu);
    field("uuid", self.uuid);
    field("pci_address", self.pci_address);
    field("driver", self.driver);
    field("link", self.link);
    field("cpu", self.cpu);
    field("cpus", self.cpus);
    field("threads", self.threads);
    field("device", self.device);
    field("rank", self.rank);
  }
};

/// One measured case.
struct row {
  std::string suite, name, variant, direction;
  std::size_t bytes = 0;
  /// Only in a file about several GPUs.
  std::optional<std::size_t> device = {};
  /// Why the case did not run. It then has none of the fields below.
  std::optional<std::string> skipped = {};
  std::optional<std::string> unit = {};
  std::optional<double> median = {}, min = {}, max = {};
  /// The width of the middle half of the samples, as a share of the median.
  std::optional<double> spread = {};
  std::optional<bool> noisy = {};
  std::optional<std::size_t> samples = {};
  std::optional<bool> verified = {};

  static void fields(auto& self, auto&& field) {
    field("suite", self.suite);
    field("case", self.name);
    field("variant", self.variant);
    field("direction", self.direction);
    field("bytes", self.bytes);
    field("device", self.device);
    field("skipped", self.skipped);
    field("unit", self.unit);
    field("median", self.median);
    field("min", self.min);
    field("max", self.max);
    field("spread", self.spread);
    field("noisy", self.noisy);
    field("samples", self.samples);
    field("verified", self.verified);
  }

  [[nodiscard]] bool wrong() const { return !skipped && verified == false; }
  /// Whether it has a figure that means something.
  [[nodiscard]] bool sound() const { return !skipped && !wrong(); }
  /// A trace's few samples serve its estimates, and are too rough to judge a machine by.
  [[nodiscard]] bool comparable() const { return sound() && suite != "calibration"; }
  [[nodiscard]] double figure() const { return median.value_or(0); }
  [[nodiscard]] std::string unit_name() const { return unit.value_or(""); }

  /// Equal for the same measurement on any machine.
  [[nodiscard]] auto key() const {
    return std::tuple(suite, name, variant, direction, bytes, unit_name());
  }
};

/// A reading of the doctor's, beside what it should be.
struct reading {
  std::string subject, what, found, expected;

  static void fields(auto& self, auto&& field) {
    field("subject", self.subject);
    field("what", self.what);
    field("found", self.found);
    field("expected", self.expected);
  }
};

struct finding {
  std::string id, subject;
  bool serious = false;
  /// The share of the speed that it costs, from 0 to 1.
  double cost = 0;
  std::string evidence, remedy;

  static void fields(auto& self, auto&& field) {
    field("id", self.id);
    field("subject", self.subject);
    field("serious", self.serious);
    field("cost", self.cost);
    field("evidence", self.evidence);
    field("remedy", self.remedy);
  }
};

/// Like calls that a traced program made from one place.
struct call_group {
  std::string site;
  /// "copy", "pin" or "allocate".
  std::string call;
  /// Of a copy: "up", "down", "device" or "host", and "pageable", "pinned" or "device".
  std::string direction = {}, memory = {};
  bool asynchronous = false;
  /// The destination's pages had never been written.
  bool untouched = false;
  /// Of a copy whose rows have gaps, rounded down to a power of two. Otherwise 0.
  std::size_t row_bytes = 0;
  std::size_t count = 0, bytes = 0;
  /// What the caller spent in the calls, and in releasing what they allocated.
  double seconds = 0;
  /// What the copies took on the GPU's clock, without the wait for earlier work.
  std::optional<double> gpu_seconds = {};
  /// The allocations that followed a release of one from the same place.
  std::size_t repeats = 0;
  /// Pinned in large blocks that no copy used.
  std::size_t unused_bytes = 0;

  static void fields(auto& self, auto&& field) {
    field("site", self.site);
    field("call", self.call);
    field("direction", self.direction);
    field("memory", self.memory);
    field("asynchronous", self.asynchronous);
    field("untouched", self.untouched);
    field("row_bytes", self.row_bytes);
    field("count", self.count);
    field("bytes", self.bytes);
    field("seconds", self.seconds);
    field("gpu_seconds", self.gpu_seconds);
    field("repeats", self.repeats);
    field("unused_bytes", self.unused_bytes);
  }
};

/// Time that a traced program lost at one place.
struct waste {
  std::string id, site;
  std::size_t count = 0, bytes = 0;
  double seconds = 0;
  /// Unknown if this machine's rates could not be measured.
  std::optional<double> saving = {};
  std::string what = {}, remedy = {};

  static void fields(auto& self, auto&& field) {
    field("id", self.id);
    field("site", self.site);
    field("count", self.count);
    field("bytes", self.bytes);
    field("seconds", self.seconds);
    field("saving", self.saving);
    field("what", self.what);
    field("remedy", self.remedy);
  }
};

struct traced_run {
  std::string command;
  double seconds = 0;
  /// Those that used CUDA.
  std::size_t processes = 0;
  /// Why the trace is incomplete, if it is.
  std::optional<std::string> problem = {};
  std::vector<waste> findings = {};
  std::vector<call_group> calls = {};

  static void fields(auto& self, auto&& field) {
    field("command", self.command);
    field("seconds", self.seconds);
    field("processes", self.processes);
    field("problem", self.problem);
    field("findings", self.findings);
    field("calls", self.calls);
  }
};

struct diagnosis {
  std::vector<finding> findings;
  std::vector<reading> readings;

  static void fields(auto& self, auto&& field) {
    field("findings", self.findings);
    field("readings", self.readings);
  }
};

struct result_file {
  /// Where it was read from. Not stored.
  std::string path;

  std::size_t schema = result_schema;
  std::string backend, version, build;
  /// When the measuring began, in UTC, as "2026-01-31T09:30:00Z".
  std::string time;
  std::optional<std::string> note;
  machine_identity machine;
  /// Each GPU of a file about several.
  std::optional<std::vector<machine_identity>> gpus;
  std::optional<diagnosis> doctor;
  std::optional<traced_run> trace;
  std::vector<row> results;

  static void fields(auto& self, auto&& field) {
    field("schema", self.schema);
    field("backend", self.backend);
    field("version", self.version);
    field("build", self.build);
    field("time", self.time);
    field("note", self.note);
    field("machine", self.machine);
    field("gpus", self.gpus);
    field("doctor", self.doctor);
    field("trace", self.trace);
    field("results", self.results);
  }

  [[nodiscard]] bool on_cpu() const { return backend != "cuda"; }
  [[nodiscard]] bool unoptimised() const { return build == "Debug"; }

  /// The model of the GPU that a row was measured on.
  [[nodiscard]] const std::string& gpu_of(const row& measured) const {
    if (!gpus) {
      return machine.gpu;
    }
    const auto card = std::ranges::find(*gpus, measured.device, &machine_identity::device);
    return card == gpus->end() ? machine.gpu : card->gpu;
  }
};

inline constexpr std::string_view cpu_figures_note =
    "host back end: these figures are a CPU's, not a GPU's";

}  // namespace ferry::tools
