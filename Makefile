PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc tests/native -name '*.h' -o -name '*.cpp')
BUILD := CMakeLists.txt $(wildcard csrc/core/*.inc src/attn8/spec/*.inc csrc/*.cmake csrc/isa/*.cmake csrc/isa/*.in)

.PHONY: demo test test-pretrained lint format sanitize package-check isa-proof windows-proof gpu-proof gpu-check \
	runners oldest-hosts newest-torch lpips-check comfyui-check architectures clean

demo: $(VENV)/eval.installed
	@$(BIN)/attn8 demo $(ARGS)

# Both workers keep all their threads, as users do. Idle ones must sleep, or they starve the other.
TEST = OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2
test: $(VENV)/dev.installed
	$(TEST) --dist loadfile -m 'not compiles and not pretrained' $(ARGS)

test-pretrained: $(VENV)/dev.installed
	$(TEST) -m pretrained $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/dev.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

sanitize package-check oldest-hosts: $(VENV)/dev.installed
	scripts/$@.sh $(abspath $(BIN))

# Into a folder that goes in front of the pinned torch.
newest-torch: $(VENV)/dev.installed
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(VENV)/$@ torch
	PYTHONPATH=$(abspath $(VENV)/$@) $(MAKE) test

# Every route into every transformers model type. Writes the table in the docs.
architectures: $(VENV)/dev.installed
	PYTHONPATH=tests $(BIN)/python -m architectures.sweep docs/architectures.md $(ARGS)

# The GPU backend without a GPU. By default int16 is left out: auto runs its kernels on wide heads.
GPU_PROOF_ARGS ?= -k 'not int16'
# Those that the supported versions of torch ship with, beside the newest, which is installed.
TRITONS := $(addprefix $(VENV)/triton-,3.6 3.7 3.8)
INTERPRET = OMP_NUM_THREADS=1 TRITON_INTERPRET=1 ATTN8_TEST_TRITON=cpu $(BIN)/pytest -q -n auto
COMPILE = $(BIN)/pytest -q -n auto -m compiles tests/backends
EACH_KERNEL = multiplies_integers or multiply_integers or reused or every_kind or feeds_flash
gpu-proof: $(VENV)/dev.installed $(TRITONS)
	$(INTERPRET) tests/gpu tests/conformance $(GPU_PROOF_ARGS)
	$(COMPILE)
	PYTHONPATH=$(abspath $(firstword $(TRITONS))) $(INTERPRET) tests/gpu/test_kernels.py tests/gpu/test_converted.py
	PYTHONPATH=$(abspath $(firstword $(TRITONS))) $(COMPILE) -k 'not trial_process or every_kind'
	set -e; for each in $(abspath $(wordlist 2,9,$(TRITONS))); do PYTHONPATH=$$each $(COMPILE) -k '$(EACH_KERNEL)'; done

$(VENV)/triton-%: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ 'triton==$*.*'

# The kernels that this CPU cannot run. Needs cmake, g++-aarch64-linux-gnu, qemu-user and llvm-mca 19.
# For Windows it needs cmake, clang, g++-mingw-w64-x86-64-posix and wine.
isa-proof: runner-modelled runner-aarch64
windows-proof: runner-windows
isa-proof windows-proof: $(VENV)/dev.installed
	scripts/$@.sh $(abspath $(BIN))

CLANG ?= $(shell command -v clang++-19 || echo clang++)
modelled := -DMODELLED=ON
aarch64 := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
windows = -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 -DCMAKE_CXX_COMPILER=$(CLANG) \
	-DCMAKE_CXX_COMPILER_TARGET=x86_64-w64-mingw32
runners: runner-modelled runner-aarch64 runner-windows
runner-%:
	cmake -S tests/native -B build/$* -DCMAKE_BUILD_TYPE=Release -DCMAKE_RULE_MESSAGES=OFF $($*) >/dev/null
	MAKEFLAGS= cmake --build build/$* --parallel $$(nproc)

# Uses the torch, Triton and pytest of $(PYTHON), since it must not need a network.
OUT ?= gpu-check
gpu-check:
	$(PYTHON) scripts/gpu_check.py "$(OUT)" $(ARGS)

# The node inside a real server. COMFYUI is a checkout, and COMFYUI_PYTHON has its requirements.
COMFYUI_PYTHON ?= $(PYTHON)
comfyui-check: $(VENV)/dev.installed
	$(if $(wildcard $(COMFYUI)/main.py),,$(error Pass COMFYUI=PATH, a checkout of ComfyUI))
	COMFYUI="$(COMFYUI)" COMFYUI_PYTHON="$(COMFYUI_PYTHON)" \
		$(BIN)/pytest tests/comfyui/check_server.py $(ARGS)

lpips-check: $(VENV)/dev.installed
	scripts/$@.sh $(abspath $(BIN))

$(BIN)/pip:
	@$(PYTHON) -m venv $(VENV)

# Python sources are used in place; the extension is rebuilt when its sources change.
$(VENV)/%.installed: pyproject.toml constraints.txt $(BUILD) $(NATIVE) | $(BIN)/pip
	@echo "Installing attn8 into $(VENV). The first time, this takes a few minutes."
	@$(BIN)/pip install --constraint constraints.txt --editable '.[$*]' >$(VENV)/install.log 2>&1 \
		|| { tail -n 60 $(VENV)/install.log; echo "The whole log is $(VENV)/install.log"; exit 1; }
	@touch $@

# In development, a failed build must not pass for a missing compiler.
$(VENV)/dev.installed: export ATTN8_REQUIRE_KERNELS = 1

clean:
	rm -rf $(VENV) build dist
