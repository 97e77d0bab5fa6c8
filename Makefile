# Every target sets up what it needs in .venv. To use an environment of your own instead:
#     make test PYTHON=python3
ifeq ($(origin PYTHON),command line)
SETUP :=
else
PYTHON := .venv/bin/python
SETUP := .venv/installed
endif

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: test lint sanitize record

PYTEST = $(PYTHON) -m pytest -q -n logical --maxprocesses 16 --dist worksteal

test: $(SETUP)
	$(PYTEST)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as main; main()"

# These two need a GPU. The first run only compiles, which would take minutes under memcheck. With
# torch's caching allocator on, memcheck would see nothing.
SANITIZED := tests/kernels/test_passes.py -k "not real_size and not torch_path"
sanitize: $(SETUP)
	$(PYTEST) $(SANITIZED)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --target-processes application-only \
		--error-exitcode 1 $(PYTHON) -m pytest -q $(SANITIZED)

# Measure everything that the book shows, on this machine. JOBS processes compile at once.
RESULTS := normlib/bench/results
JOBS ?= 4
record: $(SETUP)
	$(PYTHON) -m normlib.bench passes --jobs $(JOBS) --no-plots --out $(RESULTS) --suite \
		workloads flaggems sweep awkward fused curved rows widths masked residual corpus_report tangent
	$(PYTHON) -m normlib.bench --show $(RESULTS)/workloads.json --out _build/plots >/dev/null
	cp _build/plots/workloads.png book/headline.png
	$(PYTHON) -m normlib.bench host --out $(RESULTS)
	$(PYTHON) -m normlib.bench models --jobs $(JOBS) --out $(RESULTS)
	NORMLIB_RECORD=$(CURDIR)/$(RESULTS) $(PYTHON) -m book._tools.run $(PAGES)
	$(PYTHON) -m normlib.bench profiles --out $(RESULTS)
	rm $(RESULTS)/counters.ncu.csv

.venv/installed: requirements.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet -r requirements.txt
	touch $@

include book/book.mk
