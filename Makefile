PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc -name '*.h' -o -name '*.cpp')
INSTALL = $(BIN)/pip install --constraint constraints.txt

.PHONY: demo test lint format sanitize package-check clean

demo: $(VENV)/eval.installed
	$(BIN)/attn8 demo $(ARGS)

test: $(VENV)/dev.installed
	$(BIN)/pytest $(ARGS)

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

sanitize package-check: $(VENV)/dev.installed
	scripts/$@.sh $(abspath $(BIN))

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Python sources are used in place; the extension is rebuilt when its sources change.
$(VENV)/%.installed: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	touch $@

clean:
	rm -rf $(VENV) build dist
