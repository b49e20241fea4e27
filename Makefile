PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint perf

demo: $(VENV)/.run
	$(BIN)/unifreeze finetune --engine all

# Files run by name. In xdist's own order those with few, long tests come last, and one worker waits.
# Pass more options like this: make test ARGS="-k rows --uf-require=torch"
test: $(VENV)/.test
	$(BIN)/python -m compileall -q unifreeze backends  # once, and not in each process of a test
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

perf: $(VENV)/.perf
	$(BIN)/python -m perf $(ARGS)

$(VENV)/.run: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable ".[all]"
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.perf: $(VENV)/.%: $(VENV)/.run
	$(INSTALL) --editable ".[all,$*]"
	touch $@
