# Each target sets up what it needs from a bare Python 3.10 or later.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-slow lint format docs conformance bench

demo: $(READY)
	$(BIN)/refold demo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow'

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(READY)
	$(BIN)/python -m scripts.write_reference
	$(BIN)/python -m scripts.write_api
	$(BIN)/python -m scripts.draw_speed

conformance: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile tests/conformance --ignore tests/conformance/scale \
		--ignore tests/conformance/browser
	scripts/offline $(BIN)/pytest -q -n 2 tests/conformance/browser
	LEROBOT_PYTHON="$$($(BIN)/python -c 'from scripts.environments import *; print(lerobot_python("0.7.1")[0])')" \
		$(BIN)/python -B -m pytest -q -n 2 -p no:cacheprovider "$$REFOLD_SAMPLES/cases"
	$(BIN)/python -c 'from scripts.environments import seaweedfs; seaweedfs()'
	scripts/offline $(BIN)/pytest -q tests/conformance/scale

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[all]' --group dev
	touch $@
