#!/usr/bin/env bash
# Usage: gpu_bundle.sh ARCHIVE TESTS BENCHMARK. Packs the two programs with the libraries that they take from
# the toolchain. `./dev gpu-bundle` builds them first.
set -euo pipefail

archive=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle=$work/dtensor-gpu
mkdir -p "$bundle"/{bench,bin,lib}

root=$(dirname "${BASH_SOURCE[0]}")/..
install "$root/tools/gpu_bundle_run.sh" "$bundle/run"
install -m 644 "$root/tools/gpu_short_tier.txt" "$bundle/short_tier.txt"
install -m 644 "$root"/bench/torch_{gpu,work}.py "$bundle/bench"
install "$1" "$bundle/bin/tests"
install "$2" "$bundle/bin/bench"
git -C "$root" describe --always --dirty >"$bundle/version" 2>/dev/null || echo "of no commit" >"$bundle/version"
mkdir "$bundle/testing"
cp -RL --no-preserve=mode "$root/testing/golden" "$bundle/testing"
ldd "$@" | awk -v prefix="$CONDA_PREFIX/" 'index($3, prefix) == 1 { print $3 }' | sort -u |
  xargs -d '\n' install -t "$bundle/lib"
strip --strip-unneeded "$bundle"/bin/* "$bundle"/lib/*
tar -C "$work" -czf "$archive" dtensor-gpu
echo "$archive: $(du -h "$archive" | cut -f 1). Unpack it on the GPU host, and start dtensor-gpu/run."
