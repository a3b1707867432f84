# `make demo` and `make test` set up all that they need. PYTHON chooses the interpreter for .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
RENDERING := libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libglib2.0-0
TEST_TOOLS := chromium iproute2
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest

.PHONY: demo paper lab test lint test-franka test-lab test-so101 test-libero test-vla-eval test-install test-network test-agent test-vlm test-lerobot test-families test-fine-tuning test-smolvla test-quantiser test-calibration test-protections fuzz soak bench

demo: .venv/.demo
	$(BIN)/twoam-export --ckpt starter --out out/starter.twoam
	$(BIN)/twoam-run --robot libero --agent local --bundle out/starter.twoam --set robot.task=8 --video out/demo.mp4

# Trains and scores the three rows of the paper's table. It resumes if interrupted.
PAPER_EVAL = $(BIN)/twoam-eval --paper --layouts $(LIBERO_MEM)
paper: .venv/.dev
	@test -d "$(LIBERO_MEM)" || { echo "Name a checkout of LIBERO-Mem: make paper LIBERO_MEM=DIR"; exit 1; }
	$(BIN)/twoam-train starter --out runs/starter
	test -f runs/eyes.onnx || $(BIN)/twoam-train starter --eyes runs/eyes.onnx
	$(BIN)/twoam-train starter --out runs/baseline --set contract.takes_hints=false \
		--set data.source=twoam_train.starter.baseline:WholeTaskSource
	for run in starter baseline; do \
		test -d runs/$$run.twoam || $(BIN)/twoam-export --ckpt runs/$$run/model.pt --out runs/$$run.twoam || exit; done
	$(PAPER_EVAL) --bundle runs/starter.twoam --agent local --eyes runs/eyes.onnx --out runs/paper/2am
	$(PAPER_EVAL) --bundle runs/starter.twoam --agent local --eyes runs/eyes.onnx --no-hints --episodes 20 \
		--out runs/paper/language-only
	$(PAPER_EVAL) --bundle runs/baseline.twoam --agent instruction --episodes 20 --out runs/paper/baseline

# Calibrates, teaches, trains, exports and runs 20 trials on the Franka's simulator. It resumes if interrupted.
lab: .venv/.dev
	tests/lab/run.sh runs/lab

test: .venv/.dev
	$(PYTEST) --numprocesses 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-franka: .venv/.dev
	tests/franka/run.sh

test-lab: .venv/.dev
	rm -rf out/lab
	tests/lab/run.sh out/lab --short

test-so101: .cache/lerobot-0.7.1
	$(BIN)/uv pip install --python $< --target .cache/so101 ".[viz]" "numpy<2.6" "rustypot<2" pyserial
	$(PYTEST) -m slow tests/run/test_so101.py

test-libero: .cache/lerobot-0.7.1
	$(PYTEST) -m "" -s tests/sim/test_against_libero.py tests/sim/test_official_files.py

test-vla-eval: .venv/.dev
	$(PYTEST) -m slow -s tests/protocols/test_robosuite.py

test-install: .venv/.dev
	$(PYTEST) -m slow tests/project/test_install.py
	$(PYTEST) -m slow --numprocesses 4 tests/project/test_resolve.py # They wait for the index.

test-network: .venv/.dev
	$(PYTEST) -m slow tests/run/test_network.py

test-agent: .venv/.dev
	$(PYTEST) -m slow -s tests/agent --ignore tests/agent/test_real_vlm.py

test-vlm: .venv/.dev
	tests/agent/set_up_vlm.sh $(BIN)/python build/vlm
	$(PYTEST) -m slow -s tests/agent/test_real_vlm.py

test-lerobot: .cache/lerobot-0.3.3 .cache/lerobot-0.4.4
	$(PYTEST) -m slow tests/train/test_lerobot.py

test-families: .cache/lerobot-0.7.1
	$(PYTEST) -m slow -s tests/model tests/engines/test_families.py -k "not full_size and not fine_tuned"

test-fine-tuning: .cache/lerobot-0.7.1
	$(PYTEST) -m slow -s tests/model/test_real_lerobot.py -k fine_tuned

test-smolvla: .cache/lerobot-0.7.1
	$(PYTEST) -m slow -s tests/model/test_real_lerobot.py -k full_size

test-quantiser: .venv/.dev
	$(PYTEST) -m slow -s tests/export/test_quantiser.py

test-calibration: .venv/.dev
	$(PYTEST) -m slow -s tests/calibration

test-protections: .venv/.dev
	$(PYTEST) -m slow tests/protections
	OMP_NUM_THREADS=1 $(BIN)/python tests/protections/run.py

fuzz: .venv/.dev
	$(BIN)/python tests/fuzz/run.py

soak: .venv/.dev
	$(BIN)/twoam-export --ckpt starter --out out/starter.twoam
	PYTHONPATH=tests $(BIN)/python -m support.soak --bundle out/starter.twoam

bench: .venv/.dev
	$(BIN)/twoam-export --ckpt random:4b --out out/4b.twoam
	$(BIN)/twoam-bench --bundle out/4b.twoam --json out/4b.json
	$(BIN)/twoam-export --ckpt random:4b --engine tensorrt --precision bf16 --out out/4b-tensorrt.twoam

.venv/.demo: pyproject.toml constraints.txt
	scripts/apt-install $(RENDERING)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable ".[cpu,export,sim]"
	touch $@

.venv/.dev: .venv/.demo
	scripts/apt-install $(TEST_TOOLS)
	$(PIP) --editable ".[cpu,train,sim,franka,calibrate,dev]"
	$(PIP) --no-deps openpi-client # It asks for numpy 1, and runs on 2.
	touch $@

.cache/lerobot-0.7.1: | .venv/.dev
	$(BIN)/uv venv --clear $@.part --relocatable --python 3.12
	$(BIN)/uv pip install --python $@.part "lerobot[pi,smolvla,training]==0.7.1" torch==2.14.1 torchvision==0.29.1
	mv $@.part $@

.cache/lerobot-%: | .venv/.dev
	$(BIN)/uv venv --clear $@.part --relocatable
	$(BIN)/uv pip install --python $@.part lerobot==$* torch==2.7.1 "av<16"
	mv $@.part $@
