#include "results/text_file.hpp"

#include "system/atomic_file.hpp"
#include "system/byte_size.hpp"

#include <fmt/format.h>
#include <iconv.h>

#include <cstdio>

namespace ferry::tools {
namespace {

std::string from_utf16(const detail::input_file& source, std::string text, const char* encoding) {
  std::string converted(text.size() * 3 / 2, '\0');
  char* in = text.data();
  char* out = converted.data();
  std::size_t in_left = text.size();
  std::size_t out_left = converted.size();
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    detail::refuse_file(source.path(), "this system cannot decode UTF-16; save it as UTF-8");
  }
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left != 0) {
    detail::refuse_file(source.path(), "its UTF-16 text is damaged or truncated");
  }
  converted.resize(converted.size() - out_left);
  return converted;
}

}  // namespace

std::string read_text(const detail::input_file& source) {
  constexpr std::size_t most_bytes = 64 * detail::mib;
  if (const auto bytes = static_cast<std::size_t>(source.size()); bytes > most_bytes) {
    detail::refuse_file(source.path(),
                        fmt::format("it has {} bytes, past the limit of {}; is it the right file?",
                                    bytes, detail::format_byte_size(most_bytes)));
  }
  std::string text = source.text(0, source.size(), "its text");
  // These files start with an ASCII character, one of whose two bytes is then zero.
  if (text.size() >= 2 && (text.starts_with("\xFF\xFE") || (text[0] != 0 && text[1] == 0))) {
    text = from_utf16(source, std::move(text), "UTF-16LE");
  } else if (text.size() >= 2 && (text.starts_with("\xFE\xFF") || (text[0] == 0 && text[1] != 0))) {
    text = from_utf16(source, std::move(text), "UTF-16BE");
  }
  constexpr std::string_view mark = "\xEF\xBB\xBF";
  return text.starts_with(mark) ? text.substr(mark.size()) : text;
}

void write_text(const std::filesystem::path& path, std::string_view text) {
  // The file may be standard output.
  static_cast<void>(std::fflush(stdout));
  detail::atomic_file file(path);
  file.append(std::as_bytes(std::span(text)));
  file.commit();
}

}  // namespace ferry::tools
