# Needs Python 3.11 or later, and make. If uv is missing, it is installed into .tools/.
UV := $(if $(shell command -v uv),uv,.tools/bin/uv)
RUN := $(UV) run --all-extras

.PHONY: demo serve dev test test-mine lint format soak uv

demo: uv
	$(UV) run --no-dev my-service demo

serve: uv
	$(RUN) my-service serve

# Restarts when a file changes. With no upstreams yet: make dev COMMAND=demo
COMMAND ?= serve
dev: uv
	APP_DRAIN_TIMEOUT=1 $(RUN) python scripts/dev.py my-service $(COMMAND)

# The drills mostly wait, so four workers help even on two cores.
test: lint
	$(RUN) pytest -n 4 --dist loadgroup

test-mine: uv
	$(RUN) pytest --ignore=tests/kit

lint: uv
	$(RUN) ruff format --check .
	$(RUN) ruff check .
	$(RUN) python scripts/guard_rails.py src
	$(RUN) lint-imports
	$(RUN) mypy

format: uv
	$(RUN) ruff check --fix-only .
	$(RUN) ruff format .

soak: uv
	SOAK_REQUESTS=100000 LEDGER_OPERATIONS=20000 MEMORY_ROUNDS=20 $(RUN) pytest -n 2 -rP \
		-o faulthandler_timeout=0 --show-capture=stdout -k "test_soak or test_ledger or test_memory"

# example: start
.PHONY: remove-example
remove-example:
	python3 scripts/remove_example.py

# example: end
# [storage:start]
.PHONY: migration
migration: uv
	$(RUN) python -m my_service.storage.migrations "$(MESSAGE)"
	$(MAKE) format

# [storage:end]
uv:
	@command -v $(UV) >/dev/null || { python3 -m venv .tools && .tools/bin/pip install -q uv; }
