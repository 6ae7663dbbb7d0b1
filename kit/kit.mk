# The GPU kit; see docs/reference/gpu-kit.md.

.PHONY: gpu-kit test-gpu test-gpu-kit

# An archive for a machine with PyTorch 2.11, or with LIBTORCH_VERSION, and no network or Rust.
gpu-kit:
	kit/pack.sh dist $(VERSION)

# The kit's parts on this machine's GPU. ARGS go to kit/run. TRL and vLLM come from PYTHON, if that is set.
test-gpu: build $(if $(PYTHON),,.venv/peers.done)
	kit/gather.sh $(BIN)/kit
	PYTHON=$(or $(PYTHON),$(VENV)/python) kit/run --bin $(BIN)/kit --out runs/gpu-kit $(ARGS)

# Rehearses the kit on the emulator, and sees it report each kind of failure.
test-gpu-kit: build .venv/peers.done
	kit/gather.sh $(BIN)/kit
	BIN=$(BIN) PYTHONPATH=kit:benches $(VENV)/pytest --quiet tests/kit
