#pragma once

// Macros, so that `#if` can test them. The build reads the version from here.
// NOLINTBEGIN(modernize-macro-to-enum)
#define FERRY_VERSION_MAJOR 0
#define FERRY_VERSION_MINOR 1
#define FERRY_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)
