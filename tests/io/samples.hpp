#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace ferry::test {

// Files are put together by hand here, so that ferry's writer does not check its reader.

template <class Range>
std::string raw(const Range& values) {
  const auto all = std::as_bytes(std::span(values));
  return {reinterpret_cast<const char*>(all.data()), all.size()};
}

inline std::string npy_file(const std::string& header, const std::string& data, char version = 1) {
  const auto length = static_cast<std::uint32_t>(header.size());
  return std::string("\x93NUMPY") + version + '\0' +
         std::string(reinterpret_cast<const char*>(&length), version == 1 ? 2 : 4) + header + data;
}

inline std::string npy_dict(const std::string& type, const std::string& shape,
                            const std::string& fortran = "False") {
  return "{'descr': '" + type + "', 'fortran_order': " + fortran + ", 'shape': " + shape + ", }\n";
}

inline std::string safetensors_file(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + data;
}

inline std::string tensor_entry(const std::string& name, const std::string& type,
                                const std::string& shape, const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + type + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

}  // namespace ferry::test
