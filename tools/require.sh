#!/bin/sh
# Names each missing prerequisite, with the line that installs it.
#
#   tools/require.sh PYTHON [venv] [headers] [compiler] [clang] [arm]

set -u
python=$1
shift
status=0

has() {
  command -v "$1" >/dev/null 2>&1
}

# missing WHAT DEBIAN_PACKAGES [FEDORA_PACKAGES]
missing() {
  if has apt-get; then
    echo "$1 is missing. Install it with: sudo apt-get install $2"
  elif has dnf && [ $# -eq 3 ]; then
    echo "$1 is missing. Install it with: sudo dnf install $3"
  else
    echo "$1 is missing. Install your system's equivalent of Debian's $2"
  fi >&2
  status=1
}

python_runs() {
  "$python" -c "$1" >/dev/null 2>&1
}

if ! has "$python"; then
  missing "Python ($python)" "python3 python3-venv python3-dev" "python3 python3-devel"
  exit 1
fi
version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
if ! python_runs 'import sys; sys.exit(sys.version_info < (3, 10))'; then
  echo "Rapt needs Python 3.10 or newer, but $python is $version." \
    "Name another with: make PYTHON=python3.12" >&2
  exit 1
fi

for prerequisite in "$@"; do
  case $prerequisite in
    venv)
      python_runs 'import venv, ensurepip' ||
        missing "Python's venv module" "python$version-venv"
      ;;
    headers)
      include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
      [ -f "$include/Python.h" ] ||
        missing "Python's header Python.h" "python$version-dev" "python$version-devel"
      ;;
    compiler)
      if [ -n "${CXX:-}" ]; then
        has "${CXX%% *}" || missing "The compiler that CXX names ($CXX)" g++ gcc-c++
      else
        has c++ || has g++ || has clang++ || missing "A C++ compiler" g++ gcc-c++
      fi
      ;;
    clang)
      has clang++ || missing "Clang, with libFuzzer," "clang libclang-rt-dev" "clang compiler-rt"
      ;;
    arm)
      has aarch64-linux-gnu-g++ || missing "The Arm cross-compiler" g++-aarch64-linux-gnu
      has qemu-aarch64 || missing "QEMU's Arm emulator" qemu-user
      ;;
    *)
      echo "$0: unknown prerequisite '$prerequisite'" >&2
      exit 2
      ;;
  esac
done
exit $status
