PYTHON ?= python3
TORCH ?= 2.13.0
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check $(PIP_FLAGS)

.PHONY: demo test lint

# A model's format is told from its content, and names the extra that it needs.
EXTRA_OF := import sys, pathlib, bridge.frontends.formats as f; print(f.format_of(pathlib.Path(sys.argv[1])))

demo: .venv/verify.installed
	@extra=$$($(if $(MODEL),$(BIN)/python -c '$(EXTRA_OF)' "$(MODEL)" 2>/dev/null)); \
	case "$$extra" in tf|tflite) $(MAKE) --no-print-directory .venv/$$extra.installed;; esac
	$(BIN)/python examples/demo.py $(if $(MODEL),"$(MODEL)") $(if $(INPUTS),--inputs "$(INPUTS)")

test: .venv/dev.installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# On Linux, plain torch is the CUDA build of several GB. Without a GPU, take the CPU build.
.venv/torch.installed:
	$(PYTHON) -m venv .venv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(PIP) torch==$(TORCH)+cpu 2>/dev/null || \
		$(PIP) torch==$(TORCH) --index-url https://download.pytorch.org/whl/cpu; \
	else $(PIP) torch==$(TORCH); fi
	touch $@

.venv/%.installed: pyproject.toml .venv/torch.installed
	$(PIP) --editable ".[$*]"
	touch $@
