PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-fast test-browser test-clients check-deploy runtime-bundle proto test-long test-go bench-sidecar bench-controller model fuzz simulate soak bench bench-quick bench-audit bench-proxy lint format schemas clean

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	@echo "Installing the dependencies into .venv, which takes a minute the first time."
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: install
	@$(BIN)/coordinator demo

# Most of the time goes on waiting for real leases, so four processes run, each with its own servers.
test: install
	$(BIN)/python -m pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-fast: install
	$(BIN)/python -m pytest --numprocesses 2 tests/engine tests/protocol tests/replay tests/sdk \
		tests/transport tests/worker $(ARGS)

test-browser: install
	$(BIN)/python -m pytest -m browser $(ARGS)

test-clients: install
	$(BIN)/python -m pytest -m clients tests/clients tests/real $(ARGS)

test-long: install
	$(BIN)/python -m pytest --numprocesses 3 -m long $(ARGS)

test-go:
	cd examples/go && test -z "$$(gofmt -l .)" && go vet ./... && go test ./...

check-deploy: install
	$(BIN)/python -m pytest -m 'deploy or kubernetes' -rP --show-capture=stdout $(ARGS)

runtime-bundle: install
	rm -rf build/runtime-bundle
	$(BIN)/python -m coordinator.dev.bundle build/runtime-bundle

model:
	$(PYTHON) -m tests.spin.check

# These three take from ten minutes to an hour, so CI runs only a small part of each.
fuzz: install
	$(BIN)/python -m tests.fuzz --seconds 600 $(ARGS)

simulate: install
	$(BIN)/coordinator chaos simulate --seeds 10000 $(ARGS)

soak: install
	$(BIN)/coordinator chaos run --scenario mixed --duration 1800 --rate 200 $(ARGS)

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

bench-quick: install
	$(BIN)/python -m benchmarks --quick $(ARGS)

bench-audit: install
	$(BIN)/python -m benchmarks.audit $(ARGS)

bench-proxy: install
	$(BIN)/python -m benchmarks.proxy $(ARGS)

bench-sidecar: install
	$(BIN)/python -m benchmarks.sidecar $(ARGS)

bench-controller: install
	$(BIN)/python -m tests.deploy.bench $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

schemas: install
	$(BIN)/python -m tests.contract.generate
	$(BIN)/python -m tests.contract.surface
	$(BIN)/python -m tests.contract.references

PROTOC := $(BIN)/python -m grpc_tools.protoc --proto_path schemas/sidecar/v1

proto: install
	$(PROTOC) --python_out coordinator/sidecar --pyi_out coordinator/sidecar sidecar.proto
	GOBIN=$(CURDIR)/build go install google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
	GOBIN=$(CURDIR)/build go install google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2
	PATH="$(CURDIR)/build:$$PATH" $(PROTOC) --go_out paths=source_relative:examples/go/sidecarpb \
		--go-grpc_out paths=source_relative:examples/go/sidecarpb sidecar.proto

clean:
	rm -rf .venv build dist
