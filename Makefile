# Everything that these targets install goes into .tools/, and needs no root.

PYTHON ?= python3
# `small` links and runs on the CPU. `full` adds CUDA; ask for it on a login node that has no GPU of its own.
TORCH ?= $(shell if [ -e .tools/libtorch/full ] || nvidia-smi -L >/dev/null 2>&1; then echo full; else echo small; fi)

TORCH_full := torch==2.11.0
TORCH_small := --no-deps $(TORCH_full) nvidia-cuda-cupti==13.0.85 nvidia-cuda-runtime==13.0.96
HEADERS := --no-deps nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88
DENY := 0.19.0
CARGO_FLAGS := --release --workspace --locked
export LIBTORCH := $(CURDIR)/.tools/libtorch/torch

BUILD_TOOLS := .tools/libtorch/$(TORCH) .tools/cuda-headers/headers

.PHONY: build demo test stand-ins check-gpu format lint licences bench wheel check-wheel

build: $(BUILD_TOOLS)
	cargo build $(CARGO_FLAGS)

demo: build demo/test.jsonl
	target/release/prefixlab run examples/demo.toml
	@cat examples/after-demo.txt

test: build stand-ins
	cargo test $(CARGO_FLAGS)

stand-ins: $(BUILD_TOOLS)
	$(MAKE) --no-print-directory --silent --jobs 2 -C tests/gpu OUT=$(abspath $(or $(CARGO_TARGET_DIR),target))/release/stand-ins

# These need torch with its CUDA libraries, but no GPU.
check-gpu: build stand-ins .tools/peer/installed
	cargo test $(CARGO_FLAGS) --test counting -- --ignored --nocapture
	tests/gpu/rehearse.sh

# A macro declares these modules, so cargo fmt does not find them.
METHODS := $(wildcard $(addprefix crates/methods/src/,attacks/*.rs attacks/*/mod.rs defences/*.rs))

format:
	cargo fmt --all
	rustfmt --edition 2024 $(METHODS)

lint: $(BUILD_TOOLS) .tools/lint/installed
	cargo fmt --all --check
	rustfmt --edition 2024 --check $(METHODS)
	cargo clippy $(CARGO_FLAGS) --all-targets -- --deny warnings
	.tools/lint/bin/ruff format --check bench examples python tests/installed crates/engine/tests
	.tools/lint/bin/ruff check bench examples python tests/installed crates/engine/tests
	.tools/lint/bin/mypy bench examples python

licences: .tools/deny/bin/cargo-deny
	$< --locked check licenses sources

wheel: .tools/build/installed
	rm -rf dist
	.tools/build/bin/hatchling build --target wheel

check-wheel: wheel
	PYTHON=$(PYTHON) tests/installed/run.sh $(CURDIR)/dist/*.whl

SMOL := --model HuggingFaceTB/SmolLM2-135M --jobs score queries robust train4 train16 pgd

# BENCH holds options for bench/speed.py, such as BENCH="--model distilbert/distilgpt2".
bench: build demo/test.jsonl .tools/peer/installed
	cargo build $(CARGO_FLAGS) --examples
	.tools/peer/bin/python bench/speed.py --data demo/test.jsonl $(BENCH)
	@echo
	.tools/peer/bin/python bench/speed.py --data demo/test.jsonl $(BENCH) $(SMOL)
	@echo
	@target/release/examples/coordinator_speed
	@echo
	@target/release/examples/reading_speed

demo/test.jsonl: examples/demo_data.py
	$(PYTHON) examples/demo_data.py demo

# What is installed stays until its successor is whole, since a GPU's node may have no network.
define install
	rm -rf $(@D).new
	$(PYTHON) -m pip install --quiet --no-compile --target $(@D).new $(1) || { \
		echo "Nothing was changed. If this machine has no network, run \`make build TORCH=$(TORCH)\` on one that has." >&2; \
		exit 1; }
	touch $(@D).new/$(@F)
	rm -rf $(@D)
	mv $(@D).new $(@D)
endef

.tools/libtorch/small .tools/libtorch/full:
	$(call install,$(TORCH_$(@F)))

.tools/cuda-headers/headers:
	$(call install,$(HEADERS))

# conda-forge's build saves several minutes of compiling.
.tools/deny/bin/cargo-deny:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/deny --channel conda-forge cargo-deny=$(DENY) \
		|| cargo install --locked --root .tools/deny cargo-deny@$(DENY)

PACKAGES_peer := $(TORCH_full) transformers==5.27.1 peft==0.22.0 safetensors
PACKAGES_build := hatchling
PACKAGES_lint := ruff==0.17.8 mypy==2.5.0

.tools/%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(PACKAGES_$*)
	touch $@
