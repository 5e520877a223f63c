PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CORE := setup.py src/riffle8/backends/cpu/build.py $(wildcard src/riffle8/backends/cpu/csrc/*)
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8

# The releases of Triton that riffle8 supports, beside the one in requirements-dev.txt.
TRITON_DIR := $(abspath $(VENV))/triton
OLD_TRITON_DIR := $(TRITON_DIR)-3.6.0
NEW_TRITON_DIR := $(TRITON_DIR)-3.9.0
SWEPT_TRITON_DIRS := $(OLD_TRITON_DIR) $(TRITON_DIR)-3.8.0 $(NEW_TRITON_DIR)
# The tests that compile kernels without a GPU.
COMPILING_TESTS := tests/cli/test_cli_compile.py tests/ops/test_safety_net.py \
	tests/compat/test_triton_launch.py tests/support/test_amd_emulator.py \
	tests/backends/test_compiling.py tests/backends/test_architectures.py \
	$(wildcard tests/backends/test_cdna_*.py)

# The oldest transformers, with the hub client that it needs. `make test` runs the newest.
OLD_TRANSFORMERS := 5.17.0
OLD_TRANSFORMERS_DIR := $(abspath $(VENV))/transformers-$(OLD_TRANSFORMERS)
MODEL_TESTS := tests/models tests/runtime tests/compat tests/nn tests/convert tests/integrations \
	tests/checkpoints/test_load.py tests/checkpoints/test_hub.py tests/cli/test_chat.py \
	tests/cli/test_serve.py

# vLLM and SGLang pin other versions than `make test` does, so they get an environment of their own.
ENGINES := $(VENV)/engines
CORE_LIBRARY := src/riffle8/backends/cpu/libriffle8.so
# pip compiles nothing there, so Python must be free to keep the bytecode of what the tests import.
ENGINE_TESTS := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(ENGINES)/bin/python -m pytest tests/engines

.PHONY: engines test-engines test-engines-matrix
.PHONY: demo test test-matrix test-sweep test-isas check-gpu check-older-gpus check-gpu-memory lint

demo: $(VENV)/.installed
	$(BIN)/riffle8 generate HuggingFaceTB/SmolLM2-135M-Instruct --compare

test: $(VENV)/.installed
	$(PYTEST)

test-matrix: $(VENV)/.installed $(OLD_TRITON_DIR)/.installed $(NEW_TRITON_DIR)/.installed \
		$(OLD_TRANSFORMERS_DIR)/.installed
	$(PYTEST) --matrix -m matrix
	$(PYTEST) --emulate-arm tests/ops tests/test_rotation.py tests/backends/test_cpu_core.py \
		--ignore tests/ops/test_attend.py
	for triton in $(OLD_TRITON_DIR) $(NEW_TRITON_DIR); do \
		PYTHONPATH=$$triton $(PYTEST) --matrix $(COMPILING_TESTS) \
			-k 'releases or compiles_for_sm_90 or disk_cache' || exit; \
	done
	PYTHONPATH=$(OLD_TRANSFORMERS_DIR) $(PYTEST) -p no:huggingface_hub $(MODEL_TESTS)

test-engines: engines
	$(ENGINE_TESTS)

test-engines-matrix: engines
	$(ENGINE_TESTS) --matrix -m matrix

# The core compiles while the engines download.
engines:
	$(MAKE) --no-print-directory -j2 $(ENGINES)/.installed $(CORE_LIBRARY)

# Every GPU kernel's every variant, under each release of Triton. It takes hours.
test-sweep: $(VENV)/.installed $(SWEPT_TRITON_DIRS:=/.installed)
	for triton in "" $(SWEPT_TRITON_DIRS); do \
		PYTHONPATH=$$triton $(PYTEST) --matrix --sweep $(COMPILING_TESTS) || exit; \
	done

# The x86 instruction sets that this processor lacks, and all of Arm's tests. It takes long.
test-isas: $(VENV)/.installed
	$(PYTEST) --emulate-isas --matrix tests/ops tests/backends/test_cpu_core.py
	$(PYTEST) --emulate-arm tests/ops/test_attend.py

# In the active environment, since PyPI has no ROCm build of torch. It profiles even if tests fail.
check-gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('this torch sees no GPU')"
	$(PYTHON) -m pip install --quiet -e '.[dev]'
	$(PYTHON) -m pytest -n 4 -m "not pretrained"; tests=$$?; \
	for dtype in fp8 int8; do \
		$(PYTHON) -m riffle8 profile --dtype $$dtype --m 1,16,128,4096 \
			--shape 6144x4096,4096x4096,28672x4096,4096x14336 --output profile-$$dtype.json || exit; \
	done; exit $$tests

# On an NVIDIA GPU from sm_90 on, whose driver compiles the older builds' PTX.
check-older-gpus:
	for arch in sm_80 sm_86 sm_89; do $(PYTHON) -m pytest -n auto -m gpu --as-gpu $$arch || exit; done

# On NVIDIA. torch's allocator would hide a read past a tensor's end inside one of its own blocks.
check-gpu-memory:
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 $(PYTHON) -m pytest -m gpu \
		tests/backends/test_launching.py::test_a_ragged_last_tile_of_rows \
		tests/ops/test_attend.py tests/ops/test_gated_delta.py tests/ops/test_rotary.py \
		tests/ops/test_encoder_quantizers.py tests/ops/test_linear.py::test_weight_only

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml requirements-dev.txt $(CORE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@

$(ENGINES)/.created: requirements-engines.txt
	$(PYTHON) -m venv $(ENGINES)
	$(ENGINES)/bin/python -m pip install --quiet -c requirements-engines.txt --upgrade setuptools
	touch $@

# `pip install -e` would compile the core again. The tests need only riffle8's entry points.
$(ENGINES)/.installed: pyproject.toml $(ENGINES)/.created
	$(ENGINES)/bin/python -m pip install --quiet --no-deps --no-compile -r requirements-engines.txt
	$(ENGINES)/bin/python setup.py egg_info > /dev/null
	touch $@

$(CORE_LIBRARY): $(CORE) | $(ENGINES)/.created
	$(ENGINES)/bin/python setup.py --quiet build_ext --inplace

$(TRITON_DIR)-%/.installed: | $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) triton==$*
	touch $@

$(OLD_TRANSFORMERS_DIR)/.installed: | $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) \
		transformers==$(OLD_TRANSFORMERS) 'huggingface-hub<2' httpx httpcore certifi
	touch $@
