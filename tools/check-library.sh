#!/usr/bin/env bash
# Installs the C++ library, static and then shared. Against each, builds and runs examples/cpp and
# tests/install. BUILD may hold an earlier build, whose objects are then used again.
#
#   [CXX=compiler] tools/check-library.sh BUILD [CMAKE_OPTION...]

set -euo pipefail
build=${1:?usage: tools/check-library.sh BUILD [CMAKE_OPTION...]}
shift
source=$(cd "$(dirname "$0")/.." && pwd)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

quietly() {
  "$@" >"$work/log" 2>&1 || { cat "$work/log"; return 1; }
}

# The second form needs only linking, in all three build folders.
for shared in OFF ON; do
  quietly cmake -S "$source" -B "$build" -DBUILD_SHARED_LIBS=$shared "$@"
  quietly cmake --build "$build"

  # An installation must work wherever it is moved.
  rm -rf "$work/moved here"
  quietly cmake --install "$build" --prefix "$work/installed"
  mv "$work/installed" "$work/moved here"
  diff --recursive "$source/include" "$work/moved here/include"

  for project in examples/cpp tests/install; do
    quietly cmake -S "$source/$project" -B "$work/$project" -DBUILD_SHARED_LIBS=$shared \
      -DCMAKE_PREFIX_PATH="$work/moved here"
    quietly cmake --build "$work/$project" ${MAX_JOBS:+--parallel "$MAX_JOBS"}
    quietly ctest --test-dir "$work/$project" --output-on-failure --no-tests=error
    echo "$project, BUILD_SHARED_LIBS=$shared: $(grep 'tests passed' "$work/log")"
  done
done
