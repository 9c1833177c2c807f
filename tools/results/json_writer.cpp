#include "results/json_io.hpp"

#include <nlohmann/json.hpp>

#include <type_traits>

namespace ferry::tools {
namespace {

using json = nlohmann::ordered_json;

template <class T>
json json_of(const std::vector<T>& list);

template <class T>
json json_of(const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
    return value;
  } else {
    json record = json::object();
    T::fields(value, [&](const char* name, const auto& field) {
      if constexpr (!requires { field.has_value(); }) {
        record[name] = json_of(field);
      } else if (field) {
        record[name] = json_of(*field);
      }
    });
    return record;
  }
}

template <class T>
json json_of(const std::vector<T>& list) {
  json all = json::array();
  for (const T& each : list) {
    all.push_back(json_of(each));
  }
  return all;
}

std::string text_of(const json& value) {
  return value.dump(1, ' ', false, json::error_handler_t::replace);
}

}  // namespace

std::string to_json(const result_file& contents) { return text_of(json_of(contents)) + "\n"; }

std::string json_string(std::string_view text) { return text_of(text); }

}  // namespace ferry::tools
