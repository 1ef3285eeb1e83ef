# Every target installs what it needs. Those that use the lab need root: see docs/lab.md.
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/installed
PREPARE := PYTHONPATH=etc/lab $(BIN)/python -m eglab.prepare
# Inside the lab all is prepared already, and neither apt nor a download would work.
PREPARE_UNLESS_INSIDE := $(if $(LAB_NODE),true,$(PREPARE))
IN_LAB := etc/lab/cluster with
BEGAN := $(shell date +%s)
# tests/conftest.py explains the two rounds. A test in the lab waits about half of its time, so five fill two cores.
ROUND := $(BIN)/pytest --dist loadgroup --no-loadscope-reorder --durations=20
FIRST_ROUND := $(ROUND) -n 5 -m "not alone and not off_cluster" --ignore=tests/unit --ignore=tests/simulation
SECOND_ROUND := $(ROUND) -n 3 -m "alone or off_cluster"
TOTAL := took=$$(($$(date +%s) - $(BEGAN))); echo "make test took $$((took / 60)) min $$((took % 60)) s. Its budget is 30 min."
EVERY_TEST := failed=0; $(FIRST_ROUND) || failed=1; $(SECOND_ROUND) || failed=1; $(TOTAL); exit $$failed

.PHONY: help demo lab test test-cgroup2 check unit simulate bench soak prepare

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## /make \1\t/p' Makefile

demo: $(INSTALLED) ## restart a 1 GB kernel on stock and on ours, and then have one sleep and wake
	@$(PREPARE_UNLESS_INSIDE) cluster
	@$(IN_LAB) $(BIN)/python -m benchmarks.demo

lab: $(INSTALLED) ## leave a JupyterLab open in front of the gateway (PORT=8888)
	@$(PREPARE_UNLESS_INSIDE) cluster jupyterlab
	@PYTHONPATH=etc/lab $(BIN)/python -m eglab.doorway $(or $(PORT),8888) $(IN_LAB) $(BIN)/python -m eglab.playground

test: check ## every check and test (ARGS go to pytest)
ifeq ($(shell id -u),0)
	$(PREPARE)
	$(IN_LAB) $(if $(ARGS),$(BIN)/pytest $(ARGS),sh -c '$(EVERY_TEST)')
else
	$(BIN)/pytest $(ARGS)
endif

test-cgroup2: $(INSTALLED) ## one scenario on cgroup v2, in a slow emulated machine (EMULATOR_TIMEOUT)
	@$(PREPARE) cluster
	@PYTHONPATH=etc/lab $(BIN)/python -m eglab.emulator $(BIN)/pytest -s --timeout=0 tests/cgroup2 $(ARGS)

check: $(INSTALLED) ## lint, format, types and layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: $(INSTALLED) ## the tests that need no cluster
	$(BIN)/pytest tests/unit $(ARGS)

simulate: $(INSTALLED) ## the seeded simulation (SIMULATION_OPERATIONS, SIMULATION_SEED)
	$(BIN)/pytest -n 2 --dist loadgroup --timeout=0 tests/simulation $(ARGS)

bench: $(INSTALLED) ## the benchmarks, beside stock (ARGS name some)
	@$(PREPARE) cluster
	@$(IN_LAB) $(BIN)/python -m benchmarks $(ARGS)

soak: $(INSTALLED) ## 1,000,000 simulated operations, then the long soak on the cluster (SOAK_SECONDS, SOAK_SEED)
	$(MAKE) simulate SIMULATION_OPERATIONS=$(or $(SIMULATION_OPERATIONS),1000000)
	$(PREPARE) cluster
	SOAK_SECONDS=$(or $(SOAK_SECONDS),1800) $(IN_LAB) $(BIN)/pytest --timeout=0 tests/cluster/test_soak.py $(ARGS)

prepare: $(INSTALLED) ## download all that the lab needs, since it has no route out
	$(PREPARE) $(ARGS)

# The stamp is absent while pip works, so an interrupted install starts from scratch.
$(INSTALLED): pyproject.toml
	@if [ -e $@ ]; then rm $@; else etc/lab/make-venv .venv; fi
	$(BIN)/python -m pip -q --disable-pip-version-check install -e '.[dev]'
	@touch $@
