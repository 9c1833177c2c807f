#pragma once

#include "array_view.hpp"

// Releasing an array marks the work on the whole GPU, which spoils any capture that is under way.
// Python's garbage collector may release one at any time, so such a release waits for later.
namespace ferry::python {

/// Takes the package's function that says whether a framework is capturing a stream.
void set_capture_probe(nb::object probe);

/// Destroys `memory`, or during a capture keeps it. Any thread may call it, with the GIL or not.
void release_or_defer(array_memory* memory) noexcept;

/// Destroys what was kept, unless a capture is still under way.
void release_deferred() noexcept;

}  // namespace ferry::python
