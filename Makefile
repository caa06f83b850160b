PYTHON ?= python3
BIN := .venv/bin
LOCK := requirements-dev.txt
INSTALL := $(BIN)/pip install --quiet --constraint $(LOCK) --editable

.PHONY: demo test test-slow test-clusters test-gpu soak lint docs reference bench lock compiled

demo: .venv/demo.done compiled
	$(BIN)/python examples/demo.py

test: .venv/dev.done compiled
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "not (slow or cluster or soak)"

test-slow: .venv/engines.done compiled
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "slow and not (cluster or soak)"

test-clusters: .venv/engines.done compiled
	tests/testbeds/with-kubernetes.sh $(BIN)/pytest --numprocesses 3 --dist worksteal -m cluster

test-gpu: .venv/dev.done
	OMP_NUM_THREADS=2 $(BIN)/pytest --numprocesses auto --maxprocesses 15 --dist worksteal --gpu \
		-m "gpu or any_device" $$(grep -rlE --include 'test_*.py' 'mark\.(gpu|any_device)' tests)
	$(BIN)/python benchmarks/gpu.py

soak: .venv/engines.done compiled
	CI=true $(BIN)/pytest --capture no -m soak

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/docs.done
	rm -rf build/manual
	mkdir -p build/manual
	cp -R README.md CONTRIBUTING.md CHANGELOG.md LICENSE docs examples build/manual
	$(BIN)/zensical build --clean --strict
	@echo "To read it, run: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

reference: .venv/docs.done
	$(BIN)/python tools/reference.py > docs/reference.md
	$(BIN)/paceline schema > docs/job.schema.json

bench: .venv/engines.done .venv/peers.done compiled
	$(BIN)/python benchmarks/kills.py mlp --rounds 4
	$(BIN)/python benchmarks/kills.py gpt2-trainer --rounds 2
	$(BIN)/python benchmarks/kills.py mlp --nodes
	$(BIN)/python benchmarks/throughput.py
	$(BIN)/python benchmarks/shards.py
	$(BIN)/python benchmarks/one_machine.py
	$(BIN)/python benchmarks/first_launch.py
	$(BIN)/python benchmarks/saves.py
	$(BIN)/python benchmarks/resume_cost.py
	$(BIN)/python benchmarks/checks.py
	$(BIN)/python benchmarks/elastic.py
	$(BIN)/python benchmarks/takeover.py
	$(BIN)/python benchmarks/many_nodes.py
	$(BIN)/python benchmarks/hangs.py
	$(BIN)/python benchmarks/frameworks.py
	$(BIN)/python benchmarks/strategies.py
	$(BIN)/python benchmarks/choices.py
	$(BIN)/python benchmarks/sizes.py
	$(BIN)/python benchmarks/over_ssh.py
	tests/testbeds/with-kubernetes.sh $(BIN)/python benchmarks/edits.py
	tests/testbeds/with-kubernetes.sh $(BIN)/python benchmarks/pods.py

# Pins the newest releases that fit. torch is held, since its private names matter to the runner.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet '.[dev]' "$$(grep '^torch==' $(LOCK))"
	build/lock/bin/pip freeze --exclude paceline | sed 's/+cpu$$//' > $(LOCK)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "The pinned versions need Python 3.11 or later: make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/demo.done: pyproject.toml $(LOCK) | $(BIN)/pip
	$(INSTALL) . scikit-learn torch
	@touch $@

.venv/docs.done: pyproject.toml $(LOCK) | $(BIN)/pip
	$(INSTALL) '.[docs]'
	@touch $@

.venv/dev.done: pyproject.toml $(LOCK) | $(BIN)/pip
	$(INSTALL) '.[dev]' --no-compile
	@# On all cores, unlike pip. Some packages hold files for other versions of Python.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib 2> /dev/null || true
	@touch $@

.venv/engines.done: .venv/dev.done .venv/trackers.done
	tests/testbeds/horovod.sh .venv
	tests/testbeds/openmpi5.sh
	tests/testbeds/old-torch.sh
	tests/testbeds/minio.sh
	tests/testbeds/apptainer.sh
	tests/testbeds/slurm/install-current.sh
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/old-oci oci==2.157.1
	@touch $@

# Apart, since the trainers log to any tracker that they find. `notf` keeps TensorFlow out.
.venv/trackers.done: tests/testbeds/trackers.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/trackers --requirement $<
	@touch .venv/trackers/tensorboard/compat/notf.py $@

# NVIDIA's wheels begin at Python 3.12, but the part that we use is pure Python. 0.7.1 lacks it.
.venv/peers.done: .venv/dev.done
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/peers --only-binary :all: \
		--python-version 3.12 --platform manylinux_2_39_$$(uname -m) \
		nvidia-resiliency-ext==0.7.0 defusedxml==0.7.1 httpx==0.28.1
	@touch $@

# As an install from a wheel would be, also where Python may not write bytecode by itself.
compiled: | $(BIN)/pip
	@$(BIN)/python -m compileall -q src
