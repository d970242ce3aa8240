#!/usr/bin/env bash
# Runs dtensor's GPU tests and benchmark. It needs the driver, NCCL and cuBLASLt.
set -uo pipefail
here=$(dirname "$(readlink -f "$0")")
usage="usage: run [short [LARGEST_MIB] | all [LARGEST_MIB] | test [GOOGLETEST FLAGS] | bench [LARGEST_MIB]]
DTENSOR_REPORT names the report, and DTENSOR_TEST_SECONDS is the deadline of each test."
report=$(readlink -f "${DTENSOR_REPORT:-dtensor-gpu-report.txt}")
deadline=${DTENSOR_TEST_SECONDS:-300}
declare -A counts=([passed]=0 [failed]=0 [skipped]=0)

say() { printf '%s\n' "$*" | tee -a "$report"; }

find_libraries() {
  local folder folders=()
  mapfile -t folders < <(python3 -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null)
  path=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  # pip has CUDA 13's libraries in nvidia/cu13, and 12's each in a folder of its own.
  for folder in "${NCCL_HOME:-/nonexistent}/lib" "${folders[@]/%//nccl/lib}" "${folders[@]/%//cu13/lib}" \
    "${folders[@]/%//cublas/lib}" "${CUDA_HOME:-/usr/local/cuda}/lib64"; do
    if [ -d "$folder" ]; then path=$path:$folder; fi
  done
  if ! LD_LIBRARY_PATH=$path "$here/bin/bench" --versions >/dev/null; then
    echo "run: a library is missing; for NCCL, set NCCL_HOME or LD_LIBRARY_PATH" >&2
    exit 1
  fi
}

# The deadline ends the program's ranks too.
start() {
  local seconds=$1 program=$2
  shift 2
  (cd "$here" && LD_LIBRARY_PATH=$path TEST_TMPDIR=$scratch DTENSOR_TEST_GPUS=1 \
    exec timeout --foreground --kill-after=5 "$seconds" "$here/bin/$program" "$@") </dev/null
}

describe_host() {
  say "dtensor $(cat "$here/version"), $(date -u +%FT%TZ)"
  say "$(start 60 bench --versions 2>&1)"
  say "$(timeout 20 nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv 2>/dev/null ||
    echo "nvidia-smi names no card")"
}

run_test() {
  local name=$1 began=$SECONDS outcome=failed note=""
  shift
  start "$deadline" tests "$@" "--gtest_filter=$name" >"$scratch/log" 2>&1
  case $? in
    0) if grep -q '^\[  SKIPPED \]' "$scratch/log"; then outcome=skipped; fi
      if grep -q '^\[  PASSED  \] 1 test' "$scratch/log"; then outcome=passed; fi ;;
    124 | 137) note=", at its deadline" ;;
  esac
  counts[$outcome]=$((counts[$outcome] + 1))
  say "$(printf '%-8s%s (%s s%s)' "$outcome" "$name" $((SECONDS - began)) "$note")"
  if [ "$outcome" = failed ]; then say "$(tail -n 40 "$scratch/log" | cut -c -400 | sed 's/^/    /')"; fi
}

run_tests() {
  local name names
  mapfile -t names < <(start 60 tests "$@" --gtest_list_tests |
    awk '/^[^ ]+\.( |$)/ { suite = $1 } /^  / { print suite $1 }')
  for name in "${names[@]}"; do run_test "$name" "$@"; done
  if [ ${#names[@]} -eq 0 ]; then say "no test was found" && counts[failed]=1; fi
}

# What is left after 3 minutes is not begun, so that the benchmark still has its time.
run_short_tier() {
  local name
  deadline=${DTENSOR_TEST_SECONDS:-45}
  while read -r name; do
    if [ "$SECONDS" -lt 180 ]; then
      run_test "$name"
    else
      counts[failed]=$((counts[failed] + 1))
      say "not run $name"
    fi
  done < <(grep '^[A-Z]' "$here/short_tier.txt")
}

run_bench() {
  local mebibytes=${1:-256}
  if ! (cd "$here" && exec timeout --foreground --kill-after=5 120 python3 -B -m bench.torch_gpu "$mebibytes") \
    </dev/null >"$scratch/pytorch" 2>"$scratch/log"; then
    say "PyTorch didn't run: $(tail -n 1 "$scratch/log")"
  fi
  start 300 bench "$mebibytes" "$scratch/pytorch" 2>&1 | tee -a "$report" && return
  counts[failed]=$((counts[failed] + 1))
  say "failed  the benchmark"
}

what=${1:-short}
[ $# -eq 0 ] || shift
case $what in short | all | test | bench) ;; *) echo "$usage" >&2 && exit 2 ;; esac
find_libraries
scratch=$(mktemp -d) || exit 1
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT
: >"$report" || exit 1
describe_host
case $what in
  short) run_short_tier ;;
  all) run_tests ;;
  test) run_tests "$@" ;;
esac
[ "$what" = test ] || run_bench "$@"
say "${counts[passed]} passed, ${counts[failed]} failed, ${counts[skipped]} skipped in $SECONDS s"
echo "The report is $report"
[ "${counts[failed]}" -eq 0 ]
