#pragma once

#include "array_view.hpp"

#include <ferry/registration.hpp>

namespace ferry::python {

/// Keeps an array alive and pinned, from its lowest byte to its highest.
class pinned_range {
 public:
  explicit pinned_range(array_view array);
  pinned_range(const pinned_range&) = delete;
  pinned_range& operator=(const pinned_range&) = delete;
  ~pinned_range() { close(); }

  void close();

 private:
  array_view array_;
  registration pinned_;
};

}  // namespace ferry::python
