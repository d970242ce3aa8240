#!/usr/bin/env bash
# Usage: gpu_bundle.sh ARCHIVE PROGRAM... Packs the programs with the libraries that they take from
# the toolchain. `./dev gpu-bundle` builds them first.
set -euo pipefail

archive=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle=$work/dtensor-gpu
mkdir -p "$bundle/bin" "$bundle/lib"

install "$(dirname "${BASH_SOURCE[0]}")/gpu_bundle_run.sh" "$bundle/run"
install "$@" "$bundle/bin"
install -D -m 644 -t "$bundle/testing/golden" "$(dirname "${BASH_SOURCE[0]}")"/../testing/golden/*.safetensors
ldd "$@" | awk -v prefix="$CONDA_PREFIX/" 'index($3, prefix) == 1 { print $3 }' | sort -u |
  xargs -d '\n' install -t "$bundle/lib"
strip --strip-unneeded "$bundle"/bin/* "$bundle"/lib/*
tar -C "$work" -czf "$archive" dtensor-gpu
echo "$archive: $(du -h "$archive" | cut -f 1). Unpack it on the GPU host, and start dtensor-gpu/run."
