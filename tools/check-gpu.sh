#!/usr/bin/env bash
# Builds Rapt and checks it on a real GPU, offline and within a time limit. It uses the Python,
# PyTorch, CMake and nanobind that it finds, and installs nothing. See docs/building.md.
#
#   [PYTHON=python3] [CHECKS="kernels pytest sanitizer bench"] [TIME_LIMIT=570] \
#     [CMAKE_ARGS=...] tools/check-gpu.sh [LOG_FOLDER]

# Most functions are called through `attempt`, which ShellCheck cannot follow.
# shellcheck disable=SC2317
set -uo pipefail

all_checks="kernels pytest sanitizer bench"
python=${PYTHON:-python3}
checks=${CHECKS:-$all_checks}
time_limit=${TIME_LIMIT:-570}

refuse() {
  echo "check-gpu: $*" >&2
  exit 2
}

[[ $# -le 1 && ${1:-} != -* ]] || refuse "expected at most one argument, the folder for the logs"
[[ $time_limit =~ ^[1-9][0-9]*$ ]] || refuse "TIME_LIMIT is '$time_limit'; expected whole seconds"
for check in $checks; do
  [[ " $all_checks " == *" $check "* ]] || refuse "CHECKS has '$check'; expected any of $all_checks"
done
logs=${1:-$(mktemp -d -t rapt-gpu-logs.XXXXXX)}
{ mkdir -p -- "$logs" && logs=$(cd "$logs" && pwd) && : >"$logs/summary.txt"; } ||
  refuse "cannot write logs to $logs"
[[ $python != */* || $python == /* ]] || python=$PWD/$python

cd "$(dirname "$0")/.." || exit
work=$(mktemp -d) || exit
mkdir "$work/running" "$work/output"
for log in build doctor $all_checks; do rm -f "$logs/$log.log"; done

cores=$(nproc)
# Processes that share the GPU take turns on it, but most of a test's time goes to compiling.
workers=$(((cores + 2) / 3))

# With these set, the tests would pass on a stand-in, or on kernels compiled earlier.
unset RAPT_CUDA_DRIVER RAPT_NVRTC RAPT_BACKEND RAPT_DEBUG
export RAPT_CACHE_DIR=$work/kernel-cache PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH}
export PYTHONUNBUFFERED=1 CMAKE_BUILD_PARALLEL_LEVEL=$cores
if [[ -z ${CMAKE_GENERATOR:-} ]] && command -v ninja >/dev/null; then
  export CMAKE_GENERATOR=Ninja
fi

# Steps and their results

wanted() { [[ " $checks " == *" $1 "* ]]; }

has_module() { "$python" -c "import $1" 2>/dev/null; }

# record NAME RESULT [REMARK]
record() { printf '%-26s %-8s %s\n' "$1" "$2" "${3:-}" | tee -a "$work/results"; }

# Steps that run side by side write apart. Afterwards those of a GROUP share one log.
keep_output() {
  {
    flock 1
    printf '=== %s\n' "$1"
    cat "$work/output/$1"
    echo
  } >>"$logs/${1%%:*}.log"
}

# attempt GROUP:NAME SECONDS COMMAND...: runs it for that long at most, and sets `remark`.
attempt() {
  local name=$1 seconds=$2 start=$SECONDS status
  shift 2
  ((seconds <= time_limit - start)) || seconds=$((time_limit - start))
  if ((seconds <= 0)); then
    remark="no time was left for it"
    : >"$work/output/$name"
    return 124
  fi
  timeout --kill-after=5 "$seconds" "$@" >"$work/output/$name" 2>&1 </dev/null &
  echo $! >"$work/running/$name"
  wait $!
  status=$?
  keep_output "$name"
  rm -f "$work/running/$name"
  remark="$((SECONDS - start)) s"
  if ((status != 0 && SECONDS - start >= seconds)); then
    remark="stopped at its limit of $seconds s"
    return 124
  fi
  ((status == 0)) || remark="exit status $status after $remark"
  return "$status"
}

# conclude NAME STATUS
conclude() {
  if (($2 == 0)); then record "$1" passed "$remark"; else record "$1" FAILED "$remark"; fi
  return "$2"
}

step() {
  attempt "$@"
  conclude "$1" $?
}

said() { grep --quiet --fixed-strings "$2" "$work/output/$1"; }

finish() {
  local status=0 name result
  while read -r name result _; do
    [[ $result == FAILED ]] || continue
    status=1
    [[ ! -s $work/output/$name ]] || printf '\n=== The end of %s\n%s\n' "$name" \
      "$(tail -n 15 "$work/output/$name" | cut -c -200)"
  done <"$work/results"
  {
    printf '\n=== Summary\n'
    cat "$work/results"
    printf '\n%d passed, %d skipped, %d failed in %d s. The logs are in %s.\n' \
      "$(count passed)" "$(count skipped)" "$(count FAILED)" "$SECONDS" "$logs"
  } | tee "$logs/summary.txt"
  exit "$status"
}

count() { awk -v result="$1" '$2 == result { n++ } END { print n + 0 }' "$work/results"; }

# `timeout` puts each command in a process group of its own, which no Ctrl-C reaches.
clean_up() {
  local job file
  for job in $(jobs -p); do kill "$job" 2>/dev/null; done
  for file in "$work"/running/*; do
    [[ -f $file ]] || continue
    kill "$(<"$file")" 2>/dev/null
    keep_output "${file##*/}"
  done
  rm -rf "$work"
}
trap clean_up EXIT

# Building

find_gpu() {
  step doctor:gpu 60 "$python" -c '
import sys, torch
print("Python", sys.version.split()[0], "and PyTorch", torch.__version__)
if not torch.cuda.is_available():
    sys.exit("PyTorch finds no GPU.")
print(torch.cuda.get_device_properties(0))'
}

# As a user builds it. Failing that, by CMake alone, so that the checks still run.
build_package() {
  local lack="it needs pip, and the scikit-build-core that pyproject.toml names" status
  if has_module "pip, scikit_build_core"; then
    attempt build:wheel 180 "$python" -m pip install --verbose --disable-pip-version-check \
      --no-index --no-deps --no-build-isolation --target "$work/site" .
    status=$?
    if said build:wheel "is too old"; then
      record build:wheel skipped "$lack"
    elif conclude build:wheel "$status"; then
      return
    fi
  else
    record build:wheel skipped "$lack"
  fi
  mkdir -p "$work/site" && cp -R python/rapt "$work/site" && rm -f "$work"/site/rapt/_native.*.so
  step build:configure 60 cmake -S . -B "$work/module" -DRAPT_PYTHON=ON \
    -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')" &&
    step build:module 180 cmake --build "$work/module" --target _native &&
    step build:install 10 cmake --install "$work/module/src/python" --prefix "$work/site"
}

# Without this, tests that skip for want of a back end would seem to pass.
find_backends() {
  step doctor:backends 60 "$python" -c '
import sys, rapt
print(*rapt.backends())
if "cuda-generic" not in rapt.backends():
    sys.exit("Rapt has no CUDA back end that can run here.")'
}

# Checks

check_kernels() {
  local build=$work/kernels program shard status
  # A local URL, so that a missing GoogleTest is noticed at once and nothing is downloaded.
  # shellcheck disable=SC2086
  attempt kernels:configure 60 cmake -S . -B "$build" -DRAPT_TESTS=ON -DRAPT_CUDA_TESTS=ON \
    -DRAPT_GOOGLETEST_URL="file://$work/none" ${CMAKE_ARGS:-}
  status=$?
  if said kernels:configure "The C++ tests need Google"; then
    record kernels skipped "no GoogleTest; CMAKE_ARGS=-DRAPT_GOOGLETEST_SOURCE=FOLDER gives its sources"
    return
  fi
  conclude kernels:configure "$status" || return
  step kernels:build 150 cmake --build "$build" --target rapt_cuda_kernel_tests || return
  program=$(find "$build" -type f -name rapt_cuda_kernel_tests)
  for ((shard = 0; shard < workers; ++shard)); do
    # The driver maps memory where ASan would otherwise keep a gap.
    step "kernels:shard-$shard" 120 env ASAN_OPTIONS=protect_shadow_gap=0 \
      GTEST_TOTAL_SHARDS="$workers" GTEST_SHARD_INDEX="$shard" "$program" --gtest_brief=1 &
  done
  wait
}

check_pytest() {
  local parallel=()
  has_module pytest || { record pytest skipped "pytest is not installed"; return; }
  ! has_module xdist || parallel=(--numprocesses "$workers")
  step pytest:gpu 210 env OMP_NUM_THREADS=2 "$python" -m pytest -p no:cacheprovider \
    --verbose --durations 10 "${parallel[@]}" tests/python/gpu
}

run_sanitizer() {
  # In PyTorch's pool every tensor would border on valid memory, and reuse written bytes. Libraries
  # probe the driver with calls that are meant to fail, so API errors are no finding.
  attempt "sanitizer:$2" 210 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=1 \
    "$1" --tool "$2" --error-exitcode 1 --report-api-errors no "$python" tools/gpu_slice.py
  local status=$?
  if said "sanitizer:$2" "Device not supported"; then
    record "sanitizer:$2" skipped "compute-sanitizer does not support this device"
  else
    conclude "sanitizer:$2" "$status"
  fi
}

check_sanitizer() {
  local program tool
  if ! program=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer); then
    record sanitizer skipped "compute-sanitizer is not installed"
    return
  fi
  for tool in memcheck racecheck synccheck initcheck; do run_sanitizer "$program" "$tool" & done
  wait
}

bench() { attempt "bench:$1" "$2" "$python" -m rapt bench --device cuda "${@:3}"; }

# A process for each part, so that one that fails or overruns leaves the others their figures.
check_bench() {
  local name seconds arguments status
  # shellcheck disable=SC2086
  while read -r name seconds arguments; do
    bench "$name" "$seconds" $arguments
    conclude "bench:$name" $?
  done <<END
large       150  --dtype bf16 --work forward --work backward large
paged        90  --dtype bf16 --work paged large-decode
first-call   90  --dtype bf16 --work first-call
functions   150  --dtype bf16 large-programmable
END
  # These only use up the time that is left, though a wrong result still counts.
  # shellcheck disable=SC2086
  while read -r name arguments; do
    bench "$name" "$time_limit" $arguments
    status=$?
    if ((status == 124)); then
      record "bench:$name" skipped "$remark"
    else
      conclude "bench:$name" $status
    fi
  done <<END
decode      --dtype bf16 decode
small       --dtype bf16 --work forward --work backward forward
large-fp16  --dtype fp16 --work forward --work backward large
END
}

find_gpu || finish
build_package || finish
step doctor:report 90 "$python" -m rapt doctor &
find_backends || { wait; finish; }
for check in kernels pytest sanitizer; do
  ! wanted $check || "check_$check" &
done
wait
! wanted bench || check_bench # Alone, as it is timed.
finish
