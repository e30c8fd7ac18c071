VENV ?= .venv
BASE_PYTHON ?= python$(shell cat .python-version)
PYTHON := $(VENV)/bin/python
STUBS := $(VENV)/stubs
# PHOTOS=path, FASHION=path, TINY_IMAGENET=path, COCO=path, WIKITEXT=path and YOLO=file.py:factory add the accuracy benchmarks to "make bench".

.PHONY: quickstart test test-runtime matrix gpu lint bench

quickstart: $(VENV)/.examples
	$(PYTHON) examples/quickstart.py

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# Installs fxquant.runtime as the README says, into an environment that has no torch, and uses it.
test-runtime:
	$(BASE_PYTHON) -m venv $(VENV)-runtime
	$(VENV)-runtime/bin/python -m pip install --quiet -r requirements/runtime.txt pytest
	$(VENV)-runtime/bin/python -m pip install --quiet --no-deps . && rm -r build
	$(VENV)-runtime/bin/python -I -m pytest -q --noconftest -o pythonpath= tests/without_torch.py

# With the slow tests, on the oldest torch that is supported and on the newest.
# Python 3.15 joins once ONNX Runtime has a build for it.
matrix:
	FXQUANT_TEST_SLOW=1 $(MAKE) test VENV=.venv-oldest PINS="torch==2.11.*"
	FXQUANT_TEST_SLOW=1 $(MAKE) test VENV=.venv-newest PINS="--upgrade torch torchvision"

# For a machine with a GPU, and the python3 that it has. It needs no network.
gpu:
	OMP_NUM_THREADS=1 python3 -m pytest -q -n auto --dist worksteal tests/gpu
	PYTHONPATH=.:$$PYTHONPATH python3 benchmarks/qat_step.py --device cuda --tools torch.ao --autocast off bfloat16

lint: $(VENV)/.test $(STUBS)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	MYPYPATH=$(STUBS) $(PYTHON) -m mypy

# TensorRT 10's type stubs. Beside the other packages they would be imported as an empty TensorRT.
# Five of their signatures, none of which fxquant calls, are not valid Python and are repaired.
$(STUBS): requirements/stubs.txt | $(PYTHON)
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target $@ -r $<
	sed -i -e 's/, in: /, in_: /' -e 's/= None, channel_axis: int)/= None, channel_axis: int = ...)/' $@/tensorrt_bindings/tensorrt.pyi
	touch $@

bench: $(VENV)/.bench
	$(PYTHON) benchmarks/qat_step.py --rounds 15 --calibration
	$(PYTHON) benchmarks/qat_step.py --channels-last
	$(PYTHON) benchmarks/qat_step.py --kernels eager --tools modelopt
	$(PYTHON) benchmarks/qat_step.py --models convolutional transformers --tools modelopt --autocast off bfloat16
	$(PYTHON) -m benchmarks.launches --models resnet18 mobilenet_v2 efficientnet_b0 deit_tiny_patch16_224
	$(PYTHON) benchmarks/fast_paths.py
	$(PYTHON) benchmarks/warm_up.py
	$(PYTHON) benchmarks/prepare_time.py
	$(PYTHON) benchmarks/features.py
	$(PYTHON) benchmarks/command_line.py
	$(PYTHON) benchmarks/int8_module.py
	$(PYTHON) benchmarks/sentiment.py
	$(PYTHON) benchmarks/sweep.py
	$(PYTHON) -m benchmarks.random_models
ifdef PHOTOS
	$(PYTHON) -m benchmarks.placement "$(PHOTOS)" out/placement
	$(PYTHON) -m benchmarks.proof "$(PHOTOS)"
	$(PYTHON) benchmarks/observers.py "$(PHOTOS)"
	$(PYTHON) -m benchmarks.saturation "$(PHOTOS)"
	$(PYTHON) benchmarks/tensorrt_routes.py "$(PHOTOS)"
	$(PYTHON) benchmarks/tensorrt_routes.py "$(PHOTOS)" --quantize --models mobilenetv3_large_100.ra_in1k efficientnet_b0.ra_in1k
	$(PYTHON) benchmarks/ptq.py "$(PHOTOS)" out/ptq
	$(PYTHON) benchmarks/quantize_cost.py "$(PHOTOS)"
	$(PYTHON) benchmarks/quantize_cost.py "$(PHOTOS)" --repeats 10
	$(PYTHON) benchmarks/ptq.py "$(PHOTOS)" out/latency --tools ORT-MinMax NNCF ONNXRuntime OPENVINO --calibration 64 --images 100
	$(PYTHON) benchmarks/latency.py out/latency
	$(PYTHON) benchmarks/reconstruction.py "$(PHOTOS)" --steps 150
	$(PYTHON) benchmarks/reconstruction.py "$(PHOTOS)" --activation-bits 4
	$(PYTHON) benchmarks/qat_recipes.py "$(PHOTOS)"
endif
ifdef COCO
	$(PYTHON) benchmarks/detectors.py "$(COCO)" out/detr --model detr --size 224 --calibration 64 --backends tensorrt
ifdef YOLO
	$(PYTHON) benchmarks/detectors.py "$(COCO)" out/yolo --model "$(YOLO)"
endif
endif
ifdef WIKITEXT
	$(PYTHON) benchmarks/decoders.py "$(WIKITEXT)"
	$(PYTHON) benchmarks/decoders.py "$(WIKITEXT)" --time
	$(PYTHON) -m benchmarks.recurrent "$(WIKITEXT)" out/recurrent
ifdef PHOTOS
	$(PYTHON) -m benchmarks.encoders "$(WIKITEXT)" "$(PHOTOS)" out/encoders
endif
endif
ifdef TINY_IMAGENET
	$(PYTHON) benchmarks/qat_accuracy.py "$(TINY_IMAGENET)"
endif
ifdef FASHION
	$(PYTHON) benchmarks/methods.py "$(FASHION)"
endif

$(PYTHON):
	$(BASE_PYTHON) -m venv $(VENV)

# One stamp for each extra.
$(VENV)/.%: pyproject.toml $(wildcard requirements/*.txt) | $(PYTHON)
	$(PYTHON) -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
