# Each target does all of its own set-up, and needs only Python 3.11 or later.

PYTHON ?= python3
PROMPT ?= What is the capital of France, and what is it known for?
PYTEST_ARGS ?=
# Which tests the targets leave out. `make test-full` leaves out none.
LEAVE_OUT ?= redundant
BIN := .venv/bin
COMMA := ,
# The compilers for TPU and GPU take 7 GB, so they live outside the checkout and serve every clone.
ACCELERATOR_VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/mirjax/accelerator-venv
# The oldest jax on which all the Hopper kernels run. It is laid over that environment.
OLDER_JAX := 0.11.2
OLDER_JAX_FOLDER := $(ACCELERATOR_VENV)/jax-$(OLDER_JAX)
# tunix pins an older safetensors than mirjax needs, so it too gets an environment outside the checkout.
TUNIX_VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/mirjax/tunix-venv
TUNIX := google-tunix==0.1.7
# OpenVINO's converter pins an older transformers.
OPENVINO_VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/mirjax/openvino-venv
NEWEST_PYTHON ?= $(firstword $(shell python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null) \
	$(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.12*/bin/python) $(PYTHON))

TPU := $(shell test -e /dev/accel0 || grep -qsx 0x1ae0 /sys/bus/pci/drivers/vfio-pci/*/vendor && echo tpu)
HARDWARE := $(or $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda12),$(TPU))
# torch is only the tests' judge, on the CPU. Its version is fixed so that the judge does not change under them.
TORCH := torch==2.13.0
# The tests only use its packing code, which needs none of its large dependencies.
AWQ := autoawq==0.2.9
# The tests only read its copies of published chat templates.
TRL := trl==1.16.0
# torch's CUDA libraries would overwrite JAX's, so beside a GPU it gets an environment of its own.
TORCH_VENV := $(if $(filter cuda12,$(HARDWARE)),.venv-torch,.venv)
# Tests run a process to a core, where the spare threads of torch and BLAS only spin.
JUDGE := TORCH_PYTHON=$(CURDIR)/$(TORCH_VENV)/bin/python OMP_NUM_THREADS=1
SOURCES := $(CURDIR):$(CURDIR)/kernels
BUILDS := tests/tools/planning/test_costs.py tests/runtime/test_accelerators.py tests/tools/bench/test_accelerator_sizes.py
WORKERS := $(if $(TPU),,-n 2 --dist loadgroup)
PYTEST = $(JUDGE) $(BIN)/pytest $(WORKERS)
ACCELERATOR_PYTEST = JAX_PLATFORMS=$(if $(TPU),tpu$(COMMA),$(if $(HARDWARE),cuda$(COMMA)))cpu $(JUDGE) \
	$(ACCELERATOR_VENV)/bin/python -m pytest $(WORKERS)
UNLESS = $(if $(LEAVE_OUT),and not $(LEAVE_OUT))

.PHONY: run test test-slow test-full test-full-size test-install test-peers test-tunix lint test-accelerators accelerator-venv \
	openvino-venv

run: .venv/.run
	@$(BIN)/mirjax chat --prompt="$(PROMPT)" --temperature=0 --max_tokens=96

# libtpu belongs to one process at a time.
ifneq ($(TPU),)
.NOTPARALLEL:
endif

test: .venv/.test
	$(PYTEST) -m "not slow and not offline_compile $(UNLESS)" $(PYTEST_ARGS)

test-slow: .venv/.test
	$(PYTEST) -m "slow and not offline_compile $(UNLESS)" $(PYTEST_ARGS)

test-peers: .venv/.test openvino-venv
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(BIN)/pip install -q -e '.[peers]'
	OPENVINO_VENV=$(OPENVINO_VENV) $(JUDGE) $(BIN)/pytest -m peers tests/test_benchmarks.py $(PYTEST_ARGS)

test-tunix: $(TUNIX_VENV)/.ready
	PYTHONPATH=$(SOURCES) OMP_NUM_THREADS=1 $(TUNIX_VENV)/bin/python -m pytest $(WORKERS) tests/tunix $(PYTEST_ARGS)

test-install: .venv/.test
	$(JUDGE) $(BIN)/pytest -m install tests/test_install.py $(PYTEST_ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# On the newest jax: the kernels, the engine on each of them, and compilation for devices that are not there.
test-accelerators: .venv/.test accelerator-venv
	PYTHONPATH=$(SOURCES) $(ACCELERATOR_PYTEST) $(if $(LEAVE_OUT),-m "not $(LEAVE_OUT)") $(PYTEST_ARGS) $(BUILDS) \
		tests/runtime/test_pallas_engine.py tests/kernels
	@test -e $(ACCELERATOR_VENV)/.tpu || echo "WARNING: libtpu could not be installed, so nothing was compiled for a TPU" >&2

# All the tests, and whole published models compiled for absent devices: for an H100 on both versions of jax.
test-full: LEAVE_OUT :=
test-full: test test-slow test-accelerators test-install test-peers test-tunix test-full-size

test-full-size: .venv/.test accelerator-venv $(OLDER_JAX_FOLDER)/.ready
	PYTHONPATH=$(SOURCES) $(ACCELERATOR_PYTEST) -m full_size -rP $(PYTEST_ARGS) $(BUILDS)
	PYTHONPATH=$(OLDER_JAX_FOLDER):$(SOURCES) $(ACCELERATOR_PYTEST) -m full_size -rP -k h100 $(PYTEST_ARGS) \
		tests/tools/planning/test_costs.py

accelerator-venv: $(ACCELERATOR_VENV)/.tpu

openvino-venv: $(OPENVINO_VENV)/.ready

.venv/.run: setup.py
	@echo "Installing mirjax in .venv" >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install -q -e '.$(if $(HARDWARE),[$(HARDWARE)])' >&2
	@touch $@

.venv/.test: .venv/.run
	$(BIN)/pip install -q -e '.[runner,lint,eval,serve,clients]'
	$(BIN)/pip install -q --no-deps $(TRL)
	test -d $(TORCH_VENV) || $(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/pip install -q -e '.[eval]' $(TORCH) accelerate peft sentence-transformers compressed-tensors
	$(TORCH_VENV)/bin/pip install -q --no-deps $(AWQ)
	@touch $@

# Only the dependencies stay. They are installed from a copy, as two builds in one folder would collide.
$(ACCELERATOR_VENV)/.ready: setup.py
	$(NEWEST_PYTHON) -m venv $(ACCELERATOR_VENV)
	mkdir -p $(ACCELERATOR_VENV)/source && cp -R setup.py pyproject.toml README.md mirjax kernels $(ACCELERATOR_VENV)/source
	$(ACCELERATOR_VENV)/bin/pip install -q --upgrade '$(ACCELERATOR_VENV)/source[runner,cuda12]'
	$(ACCELERATOR_VENV)/bin/pip uninstall -q -y mirjax
	@touch $@

# The install of docs/guides/tunix.md: tunix first, and then mirjax, which upgrades what tunix has pinned.
$(TUNIX_VENV)/.ready: setup.py
	$(PYTHON) -m venv $(TUNIX_VENV)
	$(TUNIX_VENV)/bin/pip install -q $(TUNIX)
	mkdir -p $(TUNIX_VENV)/source && cp -R setup.py pyproject.toml README.md mirjax kernels $(TUNIX_VENV)/source
	$(TUNIX_VENV)/bin/pip install -q '$(TUNIX_VENV)/source[runner]'
	$(TUNIX_VENV)/bin/pip uninstall -q -y mirjax
	@touch $@

# optimum-intel asks for torchvision, which a text model does not need. Installing runs none of OpenVINO's tools, and the
# benchmarks turn their telemetry off before they run one.
$(OPENVINO_VENV)/.ready:
	$(PYTHON) -m venv $(OPENVINO_VENV)
	$(OPENVINO_VENV)/bin/pip install -q $(TORCH) openvino-genai==2026.4.1.0 nncf==3.4.0 optimum==2.3.1 \
		'transformers<5.16' requests pillow
	$(OPENVINO_VENV)/bin/pip install -q --no-deps optimum-intel==2.4.0
	@touch $@

$(OLDER_JAX_FOLDER)/.ready: $(ACCELERATOR_VENV)/.ready
	$(ACCELERATOR_VENV)/bin/pip install -q --upgrade --no-deps --target $(OLDER_JAX_FOLDER) \
		$(foreach name,jax jaxlib jax-cuda12-plugin jax-cuda12-pjrt,$(name)==$(OLDER_JAX))
	@touch $@

# Not every package index has libtpu. Away from a TPU, only the builds for one then skip, and the next run tries again.
$(ACCELERATOR_VENV)/.tpu: $(ACCELERATOR_VENV)/.ready
	$(if $(TPU),,-)$(ACCELERATOR_VENV)/bin/pip install -q \
		"jax[tpu]==$$($(ACCELERATOR_VENV)/bin/python -c 'import jax; print(jax.__version__)')" && touch $@
