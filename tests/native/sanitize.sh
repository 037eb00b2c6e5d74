#!/usr/bin/env bash
# Rebuild the runtime with AddressSanitizer and UndefinedBehaviorSanitizer, and run the tests that reach it.
# The fake CUDA driver then builds the GPU kernels with both too.
# Without an AVX-512 VNNI processor those kernels run through SIMDe (Debian: libsimde-dev).
# With one, the AVX-VNNI kernels run too, with their one new instruction in its AVX-512 encoding.
# Needs GCC, and a Python environment where ggtool is installed, but not as editable.
set -euo pipefail
cd "$(dirname "$0")/../.."
target=$(mktemp -d)
trap 'rm -rf "$target"' EXIT

emulate=OFF vnni=OFF
if grep -qw avx2 /proc/cpuinfo && ! grep -qw avx512_vnni /proc/cpuinfo; then emulate=ON; fi
if grep -qw avx_vnni /proc/cpuinfo; then vnni=vex; elif grep -qw avx512_vnni /proc/cpuinfo; then vnni=evex; fi
python -m pip install --quiet --no-deps --target "$target" . \
  -Ccmake.define.GGTOOL_SANITIZE=ON -Ccmake.define.GGTOOL_EMULATE_AVX512=$emulate \
  -Ccmake.define.GGTOOL_AVX_VNNI=$vnni -Cinstall.strip=false

# Python itself is not instrumented, and never frees everything.
export PYTHONPATH=$target ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
runtime="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
LD_PRELOAD=$runtime python -c "
from ggtool import _native
assert _native.__file__.startswith('$target'), 'another ggtool shadows the sanitized one'
print('sanitized kernel sets:', *_native.instruction_sets())"
LD_PRELOAD=$runtime python -m pytest -q -n auto --capture=sys -k "not opencl and not reference- and not [reference] and not -reference] and not (cuda and deep)" \
  tests/backends/test_{attention,block_conv,choose,delta_net,full_attention,products,runtime,walk}.py tests/weights/test_codecs.py tests/rewrite/test_convert.py \
  "tests/models/test_invariance.py::test_instruction_sets_and_threads_agree" \
  "tests/models/test_golden.py::test_trunk_and_head[ternary-cuda-short_]" "$@"
