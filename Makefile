PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests run in two processes, and the frameworks' own threads would only fight them.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q

# pip compiles nothing, so that only what the tests import is compiled, and that once.
unexport PYTHONDONTWRITEBYTECODE

LLAMA_CPP_FOLDER ?= .llama-cpp

KERNELS := setup.py $(wildcard src/loadstone/_kernels/c/*)

.PHONY: demo test test-slow test-gpu test-portable test-oldest test-sanitized lint docs bench fuzz
.PHONY: test-llama-cpp test-llama-cpp-slow

# The demo's environment holds loadstone and its dependencies, and no framework.
.venv-demo/ready: pyproject.toml $(KERNELS)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

$(VENV)/ready: pyproject.toml requirements-dev.txt $(KERNELS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable '.[keras,compression,remote,cluster]' -r requirements-dev.txt
	touch $@

demo: .venv-demo/ready
	.venv-demo/bin/loadstone ls examples/tiny.ckpt
	@echo
	.venv-demo/bin/loadstone convert examples/tiny.ckpt build/tiny.safetensors \
		--select state_dict --dtype bf16 --force

test: $(VENV)/ready
	$(PYTEST) -n 2 $(TESTS)

test-slow: $(VENV)/ready
	$(PYTEST) -m slow

test-gpu: $(VENV)/ready
	$(PYTEST) -rs tests/test_gpu.py

test-portable: $(VENV)/ready
	$(PYTEST) -n 2 --portable $(TESTS)

# These need micromamba. Without LLAMA_CPP, as in `make test`, the file is skipped.
test-llama-cpp: $(VENV)/ready
	.ci/llama-cpp $(BIN)/python $(LLAMA_CPP_FOLDER)
	LLAMA_CPP=$(LLAMA_CPP_FOLDER) $(PYTEST) -n 2 tests/test_llama_cpp.py

test-llama-cpp-slow: $(VENV)/ready
	.ci/llama-cpp $(BIN)/python $(LLAMA_CPP_FOLDER)
	LLAMA_CPP=$(LLAMA_CPP_FOLDER) $(PYTEST) -m slow tests/test_llama_cpp.py

# Python is not built with the sanitizers, so their library is preloaded. This needs GCC on Linux.
test-sanitized: $(VENV)/ready
	rm -rf build/sanitized
	CC=gcc CFLAGS='-fsanitize=address,undefined -fno-sanitize-recover=all' \
		.ci/wheel $(BIN)/python build/sanitized
	$(BIN)/python -m zipfile --extract build/sanitized/*.whl build/sanitized
	grep -q __asan_init build/sanitized/loadstone/_kernels/_native*.so
	PYTHONPATH=build/sanitized PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD=$$(gcc -print-file-name=libasan.so) \
		$(PYTEST) --noconftest --capture=sys tests/test_kernels.py

# The remote and cluster extras get a pass of their own: transformers needs a newer huggingface_hub.
test-oldest:
	$(MAKE) --always-make VENV=.venv-oldest .venv-oldest/ready
	$(PYTHON) .ci/oldest.py keras compression > .venv-oldest/oldest.txt
	.venv-oldest/bin/pip install --quiet --no-deps -r .venv-oldest/oldest.txt
	$(MAKE) VENV=.venv-oldest test
	$(PYTHON) .ci/oldest.py remote cluster > .venv-oldest/oldest.txt
	.venv-oldest/bin/pip install --quiet --no-deps -r .venv-oldest/oldest.txt
	$(MAKE) VENV=.venv-oldest test TESTS="tests/test_remote_*.py tests/test_cluster.py"

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/ready
	$(BIN)/mkdocs build --strict

# In an environment of its own, because TensorFlow holds back packages that the tests use.
bench:
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable . -r benchmarks/requirements.txt
	.ci/llama-cpp .venv-bench/bin/python $(LLAMA_CPP_FOLDER)
	LLAMA_CPP=$(LLAMA_CPP_FOLDER) .venv-bench/bin/python -m benchmarks $(ROWS)

fuzz: $(VENV)/ready
	$(BIN)/pip install --quiet atheris
	$(BIN)/python fuzz/run.py
