#!/usr/bin/env bash
# Runs every fuzzer of a build at once, and prints what each did. An input that breaks one is left
# beside its log, and is replayed by passing it to that program.
#
#   tools/fuzz.sh BUILD_FOLDER SECONDS [NAME...]

set -euo pipefail

folder=$1/tests/cpp/fuzz
seconds=$2
names=("${@:3}")
((${#names[@]} > 0)) || names=(validation expression saved_mask)

declare -A processes
trap 'kill "${processes[@]}" 2>/dev/null || true' EXIT
for name in "${names[@]}"; do
  # The corpus is kept, so each run carries on from the last. With so many edges, the entropic
  # schedule's bookkeeping would take more than half of the time.
  mkdir -p "$folder/$name.corpus"
  "$folder/rapt_fuzz_$name" "--seed-corpus=$folder/$name.corpus" "$folder/$name.corpus" \
    -max_total_time="$seconds" -timeout=60 -max_len=4096 -entropic=0 -print_funcs=0 \
    -artifact_prefix="$folder/$name." >"$folder/$name.log" 2>&1 &
  processes[$name]=$!
done

status=0
for name in "${names[@]}"; do
  if wait "${processes[$name]}"; then
    printf '%s: %s\n' "$name" "$(grep DONE "$folder/$name.log")"
  else
    printf '%s FAILED. The end of %s:\n' "$name" "$folder/$name.log"
    tail -n 60 "$folder/$name.log"
    status=1
  fi
  unset "processes[$name]"
done
exit $status
