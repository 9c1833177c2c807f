#include "trace/site_finder.hpp"

#include "trace/python_line.hpp"

#include <execinfo.h>
#include <link.h>

#include <filesystem>

namespace ferry::tools {

recording::text text_of(std::string_view text) {
  recording::text stored{};
  text.copy(stored.data(), stored.size() - 1);
  return stored;
}

site_finder::site_finder(recording& into) : into_(into) {
  into_.sites.push({});
  // The first `backtrace` loads the unwinder, which takes the loader's lock. Do it now, before the
  // recorder's lock is held.
  void* caller = nullptr;
  backtrace(&caller, 1);
}

std::uint16_t site_finder::here(bool large) {
  std::array<void*, 24> stack{};
  const auto depth = static_cast<std::size_t>(backtrace(stack.data(), stack.size()));
  recording::site found{};
  std::pair<std::vector<void*>, std::string> key;
  for (std::size_t level = 0; level < depth && !found.frames.full(); ++level) {
    if (const std::optional<recording::frame> frame = frame_at(stack[level])) {
      found.frames.push(*frame);
      key.first.push_back(stack[level]);
    }
  }
  key.second = large ? python_line() : "";
  if (const auto known = sites_.find(key); known != sites_.end()) {
    return known->second;
  }
  if (into_.sites.full()) {
    return 0;
  }
  found.python_line = text_of(large ? key.second : python_line());
  found.first_line_only = !large;
  return sites_[key] = into_.sites.push(found);
}

std::optional<recording::frame> site_finder::frame_at(void* address) {
  if (const auto known = frames_.find(address); known != frames_.end()) {
    return known->second;
  }
  // A program with a JIT compiler keeps making new addresses, so the cache has a limit.
  constexpr std::size_t max_frames = 65536;
  if (frames_.size() == max_frames) {
    frames_.clear();
  }
  return frames_[address] = look_up(address);
}

std::optional<recording::frame> site_finder::look_up(void* address) {
  struct search {
    std::uintptr_t address;
    std::optional<std::string> path;
  } wanted{reinterpret_cast<std::uintptr_t>(address), {}};
  // Not dladdr, which goes through every symbol of the library.
  dl_iterate_phdr(
      [](dl_phdr_info* module, std::size_t /*size*/, void* data) {
        search& sought = *static_cast<search*>(data);
        for (int index = 0; index < module->dlpi_phnum; ++index) {
          const auto& segment = module->dlpi_phdr[index];
          if (segment.p_type == PT_LOAD &&
              sought.address - module->dlpi_addr - segment.p_vaddr < segment.p_memsz) {
            sought = {sought.address - module->dlpi_addr, module->dlpi_name};
            return 1;
          }
        }
        return 0;
      },
      &wanted);
  if (!wanted.path) {
    return std::nullopt;
  }
  const std::string name = std::filesystem::path(*wanted.path).filename();
  for (const char* ours : {"libcuda", "libcupti", "libferry"}) {
    if (name.starts_with(ours)) {
      return std::nullopt;
    }
  }
  if (!modules_.contains(*wanted.path)) {
    if (into_.modules.full()) {
      return std::nullopt;
    }
    std::error_code ignored;
    const std::filesystem::path file =
        std::filesystem::canonical(name.empty() ? "/proc/self/exe" : *wanted.path, ignored);
    modules_[*wanted.path] = into_.modules.push(text_of(file.native()));
  }
  // A return address lies just past its call.
  return recording::frame{wanted.address - 1, modules_[*wanted.path]};
}

}  // namespace ferry::tools
