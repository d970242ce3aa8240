#!/usr/bin/env bash
# Usage: fuzz.sh [SECONDS [PARSER...]]. Fuzzes each parser with libFuzzer, under AddressSanitizer and
# UndefinedBehaviorSanitizer. It needs clang, so Bazel only lists the sources. `./dev fuzz` runs it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

seconds=${1:-600}
parsers=("${@:2}")
((${#parsers[@]} > 0)) || parsers=(layout-text layout-json plan-json safetensors zip pickle)
work=$CONDA_PREFIX/share/fuzz
mkdir -p "$work/objects" "$work/include"
ln -sfn "$PWD" "$work/include/dtensor"
clang=(clang-22 --driver-mode=g++ -std=c++20 -O1 -gline-tables-only -ffunction-sections -w
  "-fsanitize=fuzzer,address,undefined" -fno-sanitize-recover=all "-fno-sanitize=vptr,function"
  --target=x86_64-conda-linux-gnu --gcc-toolchain="$CONDA_PREFIX"
  --sysroot="$CONDA_PREFIX/x86_64-conda-linux-gnu/sysroot")

# Prints the path of each source that has changed, or whose headers have.
stale_sources() {
  local source object inputs
  for source in "$@"; do
    object=$work/objects/$(basename "$source").o
    [[ -e $object ]] && mapfile -t inputs < <(tr -s ' \134' '\n' <"$object.d" | tail -n +2) &&
      [[ -z $(find "${inputs[@]}" -newer "$object" -print -quit 2>&1) ]] || echo "$source"
  done
}

query='filter("\.cc$", labels(srcs, kind(cc_library, deps(//testing/fuzz:parsers))))'
mapfile -t labels < <(./dev bazel query "$query" --noimplicit_deps --noshow_progress)
./dev bazel build "${labels[@]}" --noshow_progress --ui_event_filters=-warning,-info
sources=(testing/fuzz/libfuzzer.cc)
for label in "${labels[@]}"; do
  path=$(tr : / <<<"${label#//}")
  [[ -e $path ]] && sources+=("$path") || sources+=("bazel-bin/$path")
done
# shellcheck disable=SC2016
stale_sources "${sources[@]}" | OBJECTS=$work/objects xargs -r -P "$(nproc)" -I {} \
  bash -c 'object=$OBJECTS/$(basename "$0").o; "$@" -MMD -MF "$object.d" -c "$0" -o "$object"' {} \
  "${clang[@]}" -iquote . -I"$work/include" -isystem "$CONDA_PREFIX/include"
mapfile -t libraries < <(./dev bazel cquery //testing/fuzz:parsers --output=starlark \
  --starlark:file=tools/link_inputs.cquery --noshow_progress | grep '^-')
"${clang[@]}" -fuse-ld=lld -Wl,--gc-sections "$work"/objects/*.o "${libraries[@]}" -o "$work/fuzzer"

fuzz() {
  local folder=$work/$1
  mkdir -p "$folder/corpus"
  if PARSER=$1 WORK=$folder "$work/fuzzer" "$folder/corpus" -max_total_time="$seconds" -timeout=10 \
    -rss_limit_mb=2048 -max_len=16384 -artifact_prefix="$folder/" >"$folder/log" 2>&1; then
    echo "$1: $(tail -n 1 "$folder/log")"
  else
    echo "$1: FAILED; see $folder/log" && return 1
  fi
}
export -f fuzz
export work seconds
# shellcheck disable=SC2016
printf '%s\n' "${parsers[@]}" | xargs -P "$(nproc)" -I {} bash -c 'fuzz "$0"' {}
