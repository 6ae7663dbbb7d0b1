# `make train` and `make test` do all the set-up that they need.

CONFIG ?= examples/support-ops/cpu.toml
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

CARGO_FLAGS := --release --locked --workspace
BIN := $(or $(CARGO_TARGET_DIR),target)/release
VENV := .venv/bin

# Build scripts run in other folders, and would take an empty value for a path.
ifeq ($(LIBTORCH),)
unexport LIBTORCH
else
override LIBTORCH := $(abspath $(LIBTORCH))
export LIBTORCH
endif

.PHONY: train test build libtorch lint test-live bench
.NOTPARALLEL:

# Trains the example, or CONFIG. ARGS go to the learner.
train: build
	$(BIN)/learner --config $(CONFIG) $(ARGS)

test: build
	cargo test $(CARGO_FLAGS)

build: libtorch
	cargo build $(CARGO_FLAGS)

# Checks LIBTORCH if it is set, and otherwise fetches libtorch. Prints its folder.
libtorch:
	@scripts/libtorch.sh

lint: libtorch .venv/lint.done
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy

# Compares with the installed transformers, PEFT and TRL, on the tiny model and on an adapter that Troupe trains.
test-live: build .venv/peers.done
	scripts/test-live.sh $(VENV)/python $(BIN)/learner $(MODEL)

# WORKLOADS is a folder with routing.toml and gsm8k.toml; see docs/results.md.
bench: build .venv/peers.done
	$(if $(WORKLOADS),,$(error set WORKLOADS to the folder that holds routing.toml and gsm8k.toml))
	$(VENV)/python benches/against_trl.py --learner $(BIN)/learner --workloads $(WORKLOADS) $(ARGS)
	$(VENV)/python benches/learning_curve.py --learner $(BIN)/learner $(WORKLOADS)/routing.toml

.venv/%.done: requirements/%.txt
	test -x $(VENV)/pip || python3 -m venv .venv
	$(VENV)/pip install --quiet --requirement $<
	touch $@
