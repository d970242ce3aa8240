#!/bin/sh
# Runs dtensor's GPU tests and benchmark. It needs the driver, NCCL and cuBLASLt.
# Usage: run [test [GOOGLETEST FLAGS] | bench [LARGEST_MIB]]
set -eu
here=$(dirname "$(readlink -f "$0")")

path=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
for folder in "${NCCL_HOME:-/nonexistent}/lib" "${CUDA_HOME:-/usr/local/cuda}/lib64" \
  "$(python3 -c 'import nvidia.nccl as n; print(n.__path__[0])' 2>/dev/null || true)/lib"; do
  if [ -d "$folder" ]; then path=$path:$folder; fi
done
if LD_LIBRARY_PATH=$path ldd "$here/bin/gpu_bench" | grep 'not found' >&2; then
  echo "run: a library is missing; for NCCL, set NCCL_HOME or LD_LIBRARY_PATH" >&2
  exit 1
fi

run_tests() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$here"
  LD_LIBRARY_PATH=$path TEST_TMPDIR=$scratch DTENSOR_TEST_GPUS=1 "$here/bin/conformance_gpu_test" "$@"
}

run_bench() {
  LD_LIBRARY_PATH=$path "$here/bin/gpu_bench" "$@"
}

what=${1:-all}
[ $# -eq 0 ] || shift
case $what in
  test) run_tests "$@" ;;
  bench) run_bench "$@" ;;
  all) run_tests && run_bench ;;
  *) echo "usage: run [test [GOOGLETEST FLAGS] | bench [LARGEST_MIB]]" >&2 && exit 2 ;;
esac
