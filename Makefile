# A thin front for CMake. Every target first installs whatever it finds missing.
BUILD ?= build
PREFIX ?= $(HOME)/.local
CMAKE_FLAGS ?=
JOBS ?= $(shell nproc)

RUN := scripts/with-deps
SANITIZED = -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG='-O1 -g1' -DCMAKE_CUDA_ARCHITECTURES=90-virtual \
	-DFERRY_BUILD_TOOLS=OFF -DFERRY_BUILD_EXAMPLES=OFF

.PHONY: all configure bench test install sanitize lint format clean

all: configure
	$(RUN) cmake --build $(BUILD) -j $(JOBS) --target ferry ferry_command

configure:
	@scripts/install-deps build
	$(RUN) cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING $(CMAKE_FLAGS)

bench: all
	$(RUN) $(BUILD)/bin/ferry bench

test: configure
	$(RUN) cmake --build $(BUILD) -j $(JOBS)
	$(RUN) ctest --test-dir $(BUILD) --output-on-failure -j 2

install: all
	$(RUN) cmake --install $(BUILD) --prefix $(PREFIX)

sanitize:
	$(MAKE) test BUILD=$(BUILD)-asan CMAKE_FLAGS="$(CMAKE_FLAGS) $(SANITIZED) -DFERRY_SANITIZE=address,undefined"
	$(MAKE) test BUILD=$(BUILD)-tsan CMAKE_FLAGS="$(CMAKE_FLAGS) $(SANITIZED) -DFERRY_SANITIZE=thread"

lint: configure
	@scripts/install-deps lint
	$(RUN) scripts/lint $(BUILD)

format:
	@scripts/install-deps lint
	$(RUN) scripts/lint --format

clean:
	rm -rf $(BUILD) $(BUILD)-asan $(BUILD)-tsan
