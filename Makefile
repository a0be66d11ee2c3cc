PYTHON ?= python3.11
WORKERS ?= 1
GIN ?= gin/imitation.gin
BIN := .venv/bin
LINT := .venv-lint/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
QUICK := $(addprefix tests/,learner/test_update.py learner/test_optimizer.py rundir/test_changes.py \
  cluster/test_coordinator.py config data envs losses)
export PATH := $(PATH):$(CURDIR)/build/redis/bin:$(CURDIR)/build/minio/bin

.PHONY: train quick test verify parts bench docs site lint lock redis minio

# Further flags go in ARGS, as in: make train WORKERS=2 ARGS=--run_dir=runs/first
train: .venv/.ready $(if $(filter-out 1,$(WORKERS)),redis)
	$(BIN)/python -m trainer.main --gin_file=$(GIN) --workers=$(WORKERS) $(ARGS)

quick: .venv/.ready redis
	$(PYTEST) $(QUICK) $(ARGS)

test: .venv/.ready redis minio
	$(PYTEST) $(ARGS)

# A part at a time: make verify PART=rebel
verify: .venv/.ready redis minio
	$(BIN)/python -m pytest -m slow -k "$(PART)" --capture=no $(ARGS)

parts: .venv/.ready
	@$(BIN)/python -m pytest -m slow --collect-only -qq

bench: .venv/.ready redis
	$(BIN)/python -m tools.bench $(ARGS)

docs: .venv/.ready
	$(BIN)/python -m tools.options

site: .venv-lint/.ready
	$(LINT)/mkdocs build

lint: .venv/.ready .venv-lint/.ready
	$(LINT)/ruff check
	$(LINT)/ruff format --check
	$(LINT)/mypy --python-executable $(BIN)/python
	PYTHONPATH=. $(LINT)/lint-imports

# Rewrites requirements/ after a change to setup.py. The large `cuda` and `envpool` extras stay out,
# and so does what MinAtar needs only for its own viewer: Keras would import pandas at every start.
lock: .venv-lint/.ready
	$(LINT)/uv pip compile --quiet --no-header --no-annotate --python-version 3.11 --all-extras \
	  setup.py --output-file requirements/locked.txt
	sed -i -E '/^(nvidia-|envpool|types-protobuf=|pandas=|seaborn=)/d' requirements/locked.txt

# The link lets `lockstep` find it outside make, once .venv is active.
redis: .venv/.ready
	@tools/install_redis.sh build/redis
	@[ ! -e build/redis/bin/redis-server ] || ln -sf ../../build/redis/bin/redis-server $(BIN)/

minio:
	@tools/install_minio.sh build/minio

.venv/.ready: requirements/locked.txt requirements/data.txt setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements/locked.txt \
	  --requirement requirements/data.txt --editable .
	touch $@

# An environment of their own, because tf-agents pins a typing-extensions that mypy cannot use.
.venv-lint/.ready: requirements/tools.txt
	$(PYTHON) -m venv .venv-lint
	$(LINT)/pip install --quiet --requirement requirements/tools.txt
	touch $@
