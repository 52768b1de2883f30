#!/usr/bin/env bash
# Builds the C++ tests under build/ and runs them. It takes one or more of:
#
#   asan           the tests under AddressSanitizer and UBSan
#   tsan           the tests under ThreadSanitizer
#   bindings       the Python tests that work the bindings hardest, under AddressSanitizer and UBSan.
#                  PYTHON is the interpreter of an environment that `make dev` has set up
#   fuzz SECONDS   fuzzes the wire parser; a failing input lands in build/fuzz/
#
# Needs CMake, Ninja, GoogleTest, and Clang with its runtimes. On Debian:
#   apt-get install cmake ninja-build libgtest-dev clang libclang-rt-dev llvm
# CXX chooses another Clang, and JOBS the number of parallel jobs.
set -euo pipefail

cd "$(dirname "$0")/../.."
jobs=${JOBS:-$(nproc)}
export UBSAN_OPTIONS=${UBSAN_OPTIONS:-print_stacktrace=1}
export TSAN_OPTIONS=${TSAN_OPTIONS:-halt_on_error=1}

# build asan|tsan|fuzz TARGET [CMAKE_OPTION...]. The bindings share the asan build's core.
build() {
  local flags="-O1 -gline-tables-only -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS" fuzz=OFF
  if [[ $1 == tsan ]]; then
    flags+=" -fsanitize=thread"
  else
    flags+=" -fsanitize=address,undefined -fno-sanitize-recover=all"
  fi
  if [[ $1 == fuzz ]]; then fuzz=ON; fi
  cmake -S . -B "build/$1" -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER="${CXX:-clang++}" \
    -DCMAKE_CXX_FLAGS="$flags" -DXHOST_PYTHON=OFF -DXHOST_TESTS=ON -DXHOST_WERROR=ON \
    -DXHOST_FUZZ="$fuzz" "${@:3}"
  cmake --build "build/$1" --target "$2" --parallel "$jobs"
}

# The runtimes of Clang 17 and older crash at start where the kernel randomizes 32 address bits.
launch() {
  if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi
}

# The environment's own interpreter would import its editable install, so its base borrows the rest.
test_bindings() {
  local python site=$PWD/build/asan/site preload
  python=$(realpath --no-symlinks "${PYTHON:?}")
  build asan _native -DXHOST_PYTHON=ON -DPython_EXECUTABLE="$python"
  rm -rf "$site" && mkdir "$site" && cp -r python/jax_xhost "$site"
  cmake --install build/asan --prefix "$site" >/dev/null
  # Without the C++ library from the start, the sanitizer cannot intercept a throw.
  preload=$("${CXX:-clang++}" -print-file-name="libclang_rt.asan-$(uname -m).so"):libstdc++.so.6
  launch env LD_PRELOAD="$preload" ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
    PYTHONPATH="$site:$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" \
    "$(realpath "$python")" -m pytest -q -k "not tcp and not nccl" \
    tests/conformance/test_{prepared,threads}.py tests/faults/test_interruptions.py \
    tests/links/test_{calls,changes_codec}.py
}

usage() {
  echo "usage: $0 [asan] [tsan] [bindings] [fuzz SECONDS]" >&2
  exit 2
}

(($#)) || usage
while (($#)); do
  case $1 in
    asan | tsan)
      build "$1" xhost_tests
      (cd "build/$1" && launch ctest --output-on-failure --no-tests=error --parallel "$jobs")
      shift
      ;;
    bindings)
      test_bindings
      shift
      ;;
    fuzz)
      [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || usage
      build fuzz xhost_fuzz_wire
      export XHOST_FUZZ_SEEDS=build/fuzz/corpus
      launch build/fuzz/tests/cpp/xhost_fuzz_wire -max_total_time="$2" -max_len=2048 -timeout=20 \
        -print_final_stats=1 -artifact_prefix=build/fuzz/ "$XHOST_FUZZ_SEEDS"
      shift 2
      ;;
    *) usage ;;
  esac
done
