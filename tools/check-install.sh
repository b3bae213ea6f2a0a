#!/usr/bin/env bash
# Installs Rapt as a user does, from a source distribution, for Python and then for C++, and checks
# the results. The wheel's build sees no CUDA toolkit, PyTorch, CMake, Ninja or Make: only the
# compiler and the programs that it calls.
#
#   [MAX_JOBS=n] [CXX=compiler] tools/check-install.sh [PYTHON]

set -euo pipefail
python=${1:-python3}
source=$(cd "$(dirname "$0")/.." && pwd)
"$source/tools/require.sh" "$python" venv headers compiler

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$python" -m venv packager
packager/bin/python -m pip install --quiet build cmake ninja
packager/bin/python -m build --sdist --outdir dist "$source" >sdist.log 2>&1 ||
  { cat sdist.log; exit 1; }

mkdir path unpacked
tar --extract --file dist/*.tar.gz --directory unpacked --strip-components 1
ln -s "$(command -v "${CXX:-c++}")" path/c++
for program in ar as ld ranlib strip uname; do
  ln -s "$(command -v $program)" path/
done

"$python" -m venv bare
# The two halves of `pip install`, taken apart to get at the wheel and the compiled objects.
env -u CXX PATH="$work/path" bare/bin/python -m pip wheel --verbose --no-deps --wheel-dir dist \
  --config-settings build-dir=build ./unpacked >wheel.log 2>&1 || { cat wheel.log; exit 1; }
bare/bin/python -m pip install --quiet dist/*.whl

grep "Compile jobs: at most" wheel.log
bare/bin/python "$source/tools/check_distribution.py" dist/*.tar.gz dist/*.whl
bare/bin/python "$source/tools/check_environment.py" --bare
bare/bin/rapt doctor

# The Ninja and the nanobind of that build have gone with pip's environment.
export PATH=$work/packager/bin:$PATH CMAKE_GENERATOR=Ninja
unpacked/tools/check-library.sh unpacked/build -DRAPT_PYTHON=OFF -DRAPT_INSTALL=ON \
  -DCMAKE_MAKE_PROGRAM="$work/packager/bin/ninja"
