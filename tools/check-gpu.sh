#!/bin/sh
# Builds Rapt and checks it on a real GPU. See `tools/check-gpu.sh --help` and docs/tuning.md.
exec "${PYTHON:-python3}" "$(dirname "$0")/check_gpu.py" "$@"
