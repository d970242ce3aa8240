#!/usr/bin/env bash
# Runs every linter, or with --fix the formatters. `./dev lint` provides the tools.
set -uo pipefail

fix=false
if [[ ${1:-} == --fix ]]; then fix=true && shift; fi
root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
files=()
for file in "$@"; do files+=("$(realpath --relative-to="$root" "$file")"); done
cd "$root" || exit 1
if ((${#files[@]} == 0)); then
  mapfile -t files < <(find . -type f -not -path './.git/*' -not -path './.venv/*' -printf '%P\n' | sort)
fi

failed=()
# check PATTERN COMMAND...: runs COMMAND on the files whose path matches PATTERN.
check() {
  local matching
  mapfile -t matching < <(printf '%s\n' "${files[@]}" | grep -P "$1")
  shift
  ((${#matching[@]} == 0)) || "$@" "${matching[@]}" || failed+=("$1")
}

# The headers that the build found. Without a toolkit, the files that need one are not tidied.
find_cuda_headers() {
  local build
  build=$(./dev bazel query @dtensor_cuda//:headers --output=location --noshow_progress 2>/dev/null)
  cuda=${build%/BUILD.bazel:*}/include
  [[ -e $cuda/nccl.h ]] && return
  mapfile -t files < <(printf '%s\n' "${files[@]}" | grep -vP '(cuda|nccl|gpu).*\.cc$')
}

# Puts each library's joined source in place of its files, since headers take most of the time.
join_sources() {
  local targets joined
  mapfile -t targets < <(./dev bazel query 'filter(_joined$, //...)' --noshow_progress 2>/dev/null)
  ./dev bazel build "${targets[@]}" //docs:snippets --noshow_progress 2>/dev/null || return
  for joined in "${targets[@]}"; do
    joined=bazel-bin/$(tr : / <<<"${joined#//}").cc
    [[ -e $cuda/nccl.h || ! $joined =~ cuda|nccl|gpu ]] || continue
    mapfile -t files < <(echo "$joined" && printf '%s\n' "${files[@]}" | grep -vxFf <(cut -d '"' -f 2 "$joined"))
  done
}

tidy() {
  local work flags kind file status
  # Sources include each other as "dtensor/...", which Bazel arranges with a link too.
  work=$(mktemp -d) && ln -s "$root" "$work/dtensor" || return 1
  flags=(-std=c++20 -I"$work" -iquote "$work/dtensor" -iquote bazel-bin -isystem "$CONDA_PREFIX/include" -isystem "$cuda"
    -fno-caret-diagnostics -DOMPI_SKIP_MPICXX -DDTENSOR_MPIRUN='"mpirun"' -DDTENSOR_LIBMPI='"libmpi.so"'
    -DDTENSOR_CUDA_LIBRARIES='"lib"' -DDTENSOR_NCCL_LIBRARIES='"lib"'
    --target=x86_64-conda-linux-gnu --gcc-toolchain="$CONDA_PREFIX" --sysroot="$CONDA_PREFIX/x86_64-conda-linux-gnu/sysroot")
  for file in lib/python3.12/site-packages/nanobind/include include/python3.12; do
    flags+=(-isystem "$DTENSOR_WHEEL_TOOLS/$file")
  done
  # The headers that the build precompiles.
  ./dev bazel build //tools:library_headers //tools:test_headers --noshow_progress 2>/dev/null
  for kind in library test; do
    clang-22 "${flags[@]}" -xc++-header -fpch-instantiate-templates "bazel-bin/tools/${kind}_headers.h" -o "$work/$kind.pch" &
  done
  wait
  # shellcheck disable=SC2016
  for file in "$@"; do
    [[ $file =~ _test|suite_|conformance_ ]] && kind="test" || kind=library
    printf '%s\0' "$file" "$work/$kind.pch"
  done | xargs -0 -n 2 -P "$(nproc)" bash -c \
    'clang-tidy --quiet --config-file=.clang-tidy "${@: -2:1}" -- "${@:1:$#-2}" -include-pch "${@: -1}"' _ "${flags[@]}"
  status=$?
  rm -r "$work"
  return $status
}

cpp='\.(cc|cu|h)$'
starlark='(\.bzl|\.bazel|WORKSPACE)$'
python='\.pyi?$'
export RUFF_NO_CACHE=true
if $fix; then
  check "$cpp" clang-format -i
  check "$starlark" buildifier
  check "$python" ruff format --quiet
else
  check "$cpp" clang-format --dry-run --Werror
  # Bazel 7 has these two built in, and their rule set would be a download.
  check "$starlark" buildifier -mode=check -lint=warn -warnings=-native-cc-common,-native-cc-info
  check '(\.sh|^dev|^\.ci/run)$' shellcheck --external-sources
  check "$python" ruff format --check --quiet
  check "$python" ruff check --quiet
  check '(?<!_test)\.pyi?$' mypy --cache-dir=/dev/null --no-error-summary
  find_cuda_headers
  (($# > 0)) || join_sources
  check '\.cc$' tidy
fi
if ((${#failed[@]} > 0)); then
  echo "lint: ${failed[*]} found problems" >&2
  exit 1
fi
