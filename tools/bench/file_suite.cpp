#include "bench/baseline.hpp"
#include "bench/copy_cases.hpp"
#include "bench/data.hpp"
#include "bench/plain_io.hpp"
#include "bench/stopwatch.hpp"
#include "bench/suites.hpp"
#include "bench/table.hpp"
#include "bench/temporary_path.hpp"
#include "bench/time_budget.hpp"
#include "machine/machine.hpp"
#include "system/byte_size.hpp"
#include "system/pages.hpp"

#include <ferry/array.hpp>
#include <ferry/batch.hpp>
#include <ferry/file.hpp>
#include <ferry/save.hpp>

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <optional>

namespace ferry::tools {
namespace {

namespace fs = std::filesystem;
using detail::mib;

/// Random bytes on the GPU, as one array and as the tensors of a model, and files of them.
class file_bench {
 public:
  file_bench(const fs::path& folder, std::size_t bytes)
      : bytes_(bytes),
        npy_(folder, ".npy"),
        model_(folder, ".safetensors"),
        pinned_(memory_kind::pinned, bytes),
        device_(memory_kind::device, bytes),
        arrived_(bytes),
        host_(padded(bytes + mib)) {
    baseline::memcpy(pinned_.data(), device_.data(), bytes);
    const stopwatch watch;
    save(npy_, whole());
    std::vector<named_array> tensors;
    for_each_tensor(whole(),
                    [&](const std::string& name, auto part) { tensors.emplace_back(name, part); });
    save(model_, tensors);
    time_to_save_ = watch.elapsed() / 2;
  }

  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] std::chrono::duration<double> time_to_save() const noexcept {
    return time_to_save_;
  }

  [[nodiscard]] bench_case pinned() {
    return upload_case("pinned",
                       [this] { baseline::memcpy(pinned_.data(), arrived_.data(), bytes_); });
  }

  /// Opens the file inside the timing, and fills memory that exists already.
  [[nodiscard]] bench_case load(bool as_model, bool cached) {
    bench_case made = upload_case("ferry", [this, as_model] {
      if (!as_model) {
        copy(ferry::open(npy_).get<std::byte, 1>(), arrived_);
        return;
      }
      const file model = ferry::open(model_);
      batch all;
      for_each_tensor(arrived_.view(), [&](const std::string& name, auto part) {
        all.add(model.get<std::byte, 1>(name), part);
      });
      copy(all);
    });
    return cached ? made : uncached(std::move(made), as_model ? model_ : npy_);
  }

  [[nodiscard]] bench_case read(const plain_io& way) {
    return uncached({.name = way.name(),
                     .run = [this, way] { way.read(npy_, host(fs::file_size(npy_))); },
                     .prepare = [this](bool checked) { poison_host(checked); },
                     .verify = [this] { return holds_data(fs::file_size(npy_) - bytes_); },
                     .skipped = why_not(way)},
                    npy_);
  }

  [[nodiscard]] bench_case write(const plain_io& way) {
    return writer(
        way.name(), [this, way] { way.write(model_, {pinned_.data(), bytes_}); }, why_not(way));
  }

  [[nodiscard]] bench_case write() {
    return writer("ferry", [this] { save(model_, {{"all", whole()}}); }, "");
  }

 private:
  static std::size_t padded(std::size_t bytes) {
    return detail::round_up(bytes, detail::page_bytes());
  }

  template <class View, class Visit>
  static void for_each_tensor(View all, Visit&& visit) {
    const auto each = detail::divide_up<std::ptrdiff_t>(all.extent(0), 100);
    for (std::ptrdiff_t first = 0; first < all.extent(0); first += each) {
      visit(std::to_string(first), all.slice(0, first, std::min(first + each, all.extent(0))));
    }
  }

  [[nodiscard]] view<std::byte, 1> whole() const { return {device_.data(), {bytes_}}; }
  [[nodiscard]] std::span<std::byte> host(std::size_t bytes) const {
    return {host_.data(), padded(bytes)};
  }
  [[nodiscard]] bool holds_data(std::size_t offset) const {
    return same_bytes(host_.data() + offset, pinned_.data(), bytes_);
  }
  [[nodiscard]] std::string why_not(const plain_io& way) const {
    return way.direct && !allows_direct_io(npy_) ? "this file system has no direct I/O" : "";
  }

  void poison_host(bool checked) const {
    if (checked) {
      for_each_part(host_.size(), [this](std::size_t first, std::size_t count) {
        std::memset(host_.data() + first, 0, count);
      });
    }
  }

  bench_case upload_case(std::string name, std::function<void()> run) {
    return {.name = std::move(name),
            .run = std::move(run),
            .prepare = [this](bool /*checked*/) { device_.poison(arrived_.data(), bytes_); },
            .verify =
                [this] {
                  baseline::memcpy(arrived_.data(), host_.data(), bytes_);
                  return holds_data(0);
                }};
  }

  static bench_case uncached(bench_case reader, const fs::path& path) {
    reader.prepare = [before = reader.prepare, path](bool checked) {
      before(checked);
      evict(path);
    };
    if (!evict(path)) {
      reader.skipped =
          "this folder's files cannot leave the page cache; choose another with --folder";
    }
    return reader;
  }

  bench_case writer(std::string name, std::function<void()> run, std::string skipped) {
    return {.name = std::move(name),
            .run = std::move(run),
            .prepare =
                [this](bool /*checked*/) {
                  model_.remove();
                  sync();
                },
            .verify =
                [this] {
                  poison_host(true);
                  plain_io{8, mib, false}.read(model_, host(fs::file_size(model_)));
                  return holds_data(fs::file_size(model_) - bytes_);
                },
            .skipped = std::move(skipped)};
  }

  std::size_t bytes_;
  temporary_path npy_;
  temporary_path model_;
  arena pinned_;
  arena device_;
  device_array<std::byte> arrived_;
  detail::page_mapping host_;
  std::chrono::duration<double> time_to_save_{};
};

void measure_cached(bench_run& run, file_bench& files) {
  comparison cached;
  for (const char* format : {"npy", "safetensors"}) {
    const std::array cases{files.pinned(), files.load(format[0] == 's', true)};
    cached.add(format, run.measure({fmt::format("cached {}", format), "up", files.bytes()}, cases,
                                   run.repeat(5, 2)));
  }
  cached.print(fmt::format("A file of {} in the page cache, to the GPU",
                           detail::format_byte_size(files.bytes())));
}

void measure_disk(bench_run& run, file_bench& files) {
  const std::size_t bytes = files.bytes();
  const std::string size = detail::format_byte_size(bytes);
  comparison cold;
  const std::array readers{files.read({16, mib, false}), files.read({16, 4 * mib, true}),
                           files.load(true, false)};
  cold.add("read", run.measure({"uncached", "up", bytes}, readers,
                               run.repeat(run.options().brief ? 2 : 5, 1)));
  cold.print(fmt::format("{} from the disk, beside plain reads into host memory", size));

  comparison saves;
  const std::array writers{files.write({1, 4 * mib, false}), files.write({8, 4 * mib, true}),
                           files.write()};
  saves.add("write and sync", run.measure({"save", "down", bytes}, writers,
                                          run.repeat(run.options().brief ? 1 : 3, 1)));
  saves.print(
      fmt::format("{} from the GPU to the disk, beside plain writes from host memory", size));
}

}  // namespace

void measure_file(bench_run& run) {
  const bench_options& options = run.options();
  // Direct I/O takes whole pages.
  const std::size_t bytes = detail::round_up(
      run.size((options.brief ? 1024 : 2048) * mib, 32 * mib), detail::page_bytes());
  std::optional<file_bench> files(std::in_place, options.folder, bytes);
  measure_cached(run, *files);

  if (options.brief && !options.size) {
    // The disk cases pass over the file about this often: three readers and three writers, with
    // their warm-ups.
    constexpr int passes = 15;
    const std::size_t fewer =
        size_within(std::chrono::seconds(20), bytes, passes * files->time_to_save());
    if (fewer < bytes) {
      files.emplace(options.folder, fewer);
    }
  }
  measure_disk(run, *files);
}

}  // namespace ferry::tools
