BIN := .venv/bin
# One stamp for each ROS, so that the set-up notices when another is sourced.
INSTALLED := .venv/installed-$(or $(ROS_DISTRO),wheels)
READY := .venv/ready-$(or $(ROS_DISTRO),wheels)

.PHONY: demo test test-oldest lint setup demo-bundle clean

demo: $(READY)
	$(BIN)/python -m liver_completion_ros.test_rig.demo

# The prefix lets the launch tests find the package without a colcon build.
test: $(READY)
	OMP_NUM_THREADS=1 AMENT_PREFIX_PATH="$(CURDIR)/.venv$${AMENT_PREFIX_PATH:+:$$AMENT_PREFIX_PATH}" $(BIN)/python -m pytest \
		--numprocesses 2 --dist loadfile --no-loadscope-reorder

# On the oldest Python and the lower bound of every dependency. It downloads several GB.
test-oldest:
	sed -nE 's/^ +"([^"]+)>=([^"]+)".*/\1==\2/p' setup.py >.oldest.txt
	echo 'pytest==7.4.4' >>.oldest.txt
	$(or $(PYTHON),python3.10) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint .oldest.txt --editable '.[test]' wheel
	.venv-oldest/bin/python -m pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy liver_completion_ros

setup: $(READY)

$(READY): $(INSTALLED)
	$(BIN)/python scripts/compile_kernels.py
	$(BIN)/python -m compileall -q liver_completion_ros
	@touch $@

$(INSTALLED): scripts/setup.sh setup.py $(wildcard requirements/*.txt)
	scripts/setup.sh
	@touch $@

demo-bundle: $(READY)
	$(BIN)/python scripts/make_demo_bundle.py

clean:
	rm -rf .venv .venv-oldest .oldest.txt out build install log *.egg-info
