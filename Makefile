# Needs Python 3.11 or later, git and make. If uv is missing, it is installed into .tools/.
UV := $(if $(shell command -v uv),uv,.tools/bin/uv)
RUN := $(UV) run

.PHONY: demo test lint drills soak bench test-live uv

demo: uv
	$(RUN) --only-group generate python scripts/demo.py build/demo

test: lint
	$(RUN) pytest -n 2 --dist loadgroup

lint: uv
	$(RUN) ruff format --check .
	$(RUN) ruff check .
	$(RUN) mypy

# The service's own tests and linters, in a fresh copy: make drills KIND=web TARGET=lint
KIND ?= agent
TARGET ?= test
drills: uv
	rm -rf build/$(KIND)
	$(RUN) cookiecutter . --no-input -o build/$(KIND) kind=$(KIND)
	$(RUN) env -u VIRTUAL_ENV $(MAKE) -C build/$(KIND)/my-service $(TARGET)

soak:
	$(MAKE) drills TARGET=soak

# Some of it, quickly: make bench ARGS="fan-10 --rounds 1"
bench: uv
	rm -rf build/bench
	$(RUN) cookiecutter . --no-input -o build/bench project_name="Bench Agent"
	$(RUN) cookiecutter . --no-input -o build/bench project_name="Bench Durable" kind=durable-agent
	$(RUN) --with-editable 'build/bench/bench-agent[mcp]' --with-editable build/bench/bench-durable \
		python -m benchmarks --output build/bench $(ARGS)

# Needs npm, and llama-server or micromamba, on PATH. It downloads a 270 MB model once.
test-live: uv
	$(RUN) --group live pytest -o addopts= tests/live

uv:
	@command -v $(UV) >/dev/null || { python3 -m venv .tools && .tools/bin/pip install -q uv; }
