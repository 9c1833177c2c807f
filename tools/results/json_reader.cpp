#include "io/json_walk.hpp"
#include "results/json_io.hpp"
#include "results/text_file.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

namespace ferry::tools {
namespace {

using detail::json_value;
using detail::refuse_file;
using key_path = std::span<const std::string>;
using json_kind = json_value::kind;

/// Far more than any run writes, and few enough that a file of empty records cannot fill memory.
constexpr std::size_t most_records = 200'000;

// Each `store` puts a value at the end of `keys`, and says whether its type fits there.

bool store(std::string& field, key_path /*keys*/, const json_value& value) {
  field = value.text;
  return value.is == json_kind::text;
}

bool store(std::size_t& field, key_path /*keys*/, const json_value& value) {
  // Some tools write 1 back as 1.0.
  const bool whole = value.is == json_kind::number && value.number >= 0 && value.number < 0x1p53 &&
                     std::trunc(value.number) == value.number;
  field = whole ? static_cast<std::size_t>(value.number) : value.count;
  return whole || value.is == json_kind::count;
}

bool store(double& field, key_path /*keys*/, const json_value& value) {
  field = value.number;
  return (value.is == json_kind::count || value.is == json_kind::number) && field >= 0;
}

bool store(bool& field, key_path /*keys*/, const json_value& value) {
  field = value.count != 0;
  return value.is == json_kind::truth;
}

template <class Record>
bool store(Record& record, key_path keys, const json_value& value);

template <class Record>
bool store(std::vector<Record>& list, key_path keys, const json_value& value) {
  if (keys.empty()) {
    list.clear();
    return value.is == json_kind::array;
  }
  if (keys.size() == 1) {
    list.emplace_back();
  }
  return list.size() <= most_records && store(list.back(), keys.subspan(1), value);
}

template <class T>
bool store(std::optional<T>& field, key_path keys, const json_value& value) {
  if (keys.empty() && value.is == json_kind::null) {
    field.reset();
    return true;
  }
  return store(field ? *field : field.emplace(), keys, value);
}

template <class Record>
bool store(Record& record, key_path keys, const json_value& value) {
  if (keys.empty()) {
    return value.is == json_kind::object;
  }
  bool fits = true;
  Record::fields(record, [&](std::string_view name, auto& field) {
    if (name == keys.front()) {
      fits = store(field, keys.subspan(1), value);
    }
  });
  return fits;
}

[[noreturn]] void refuse_as_foreign(const std::filesystem::path& path) {
  refuse_file(path, "it is not one of ferry's result files; make one with ferry bench --json FILE");
}

/// Comes before the fields are read, since another schema's may be anything.
void require_known_schema(const detail::input_file& source, std::string_view text) {
  const std::size_t start = text.find_first_not_of(" \t\r\n");
  if (start == std::string_view::npos) {
    refuse_file(source.path(), "it is empty; run the command that wrote it again");
  }
  if (text[start] != '{') {
    refuse_as_foreign(source.path());
  }
  std::size_t schema = 0;
  int parts = 0;
  walk_json(source, text, [&](key_path keys, const json_value& value) {
    if (keys.size() == 1) {
      if (keys[0] == "schema" && !store(schema, {}, value)) {
        schema = 0;
      }
      parts += keys[0] == "backend" || keys[0] == "machine" || keys[0] == "results" ? 1 : 0;
    }
  });
  if (schema > result_schema) {
    refuse_file(source.path(),
                fmt::format("it has schema {}, and this ferry reads up to {}; use a newer ferry",
                            schema, result_schema));
  }
  if (schema == 0 || parts < 3) {
    refuse_as_foreign(source.path());
  }
}

void require_complete(const result_file& read) {
  if (read.backend != "cuda" && read.backend != "host") {
    refuse_as_foreign(read.path);
  }
  for (const row& each : read.results) {
    if (each.suite.empty() || each.name.empty() || !(each.skipped || (each.unit && each.median))) {
      refuse_file(
          read.path,
          fmt::format("result {} lacks its suite, case, unit or median; the file is damaged",
                      &each - read.results.data() + 1));
    }
  }
}

}  // namespace

result_file read_results(const std::filesystem::path& path) {
  const detail::input_file source(path);
  const std::string text = read_text(source);
  require_known_schema(source, text);
  result_file read;
  read.path = path;
  walk_json(source, text, [&](key_path keys, const json_value& value) {
    if (!store(read, keys, value)) {
      refuse_file(path, fmt::format("what it has at /{} does not fit there; the file is damaged",
                                    fmt::join(keys, "/")));
    }
  });
  require_complete(read);
  return read;
}

}  // namespace ferry::tools
