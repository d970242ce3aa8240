#!/usr/bin/env bash
# Installs the wheel outside the checkout, beside PyTorch, and runs python/tests or python/conformance.
set -euo pipefail

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
python=("$root/dev" peers python)
if [[ ${1:-} == --python ]]; then python=("$2") && shift 2; fi
tests=$root/python/tests
if [[ ${1:-} == --conformance ]]; then tests=$root/python/conformance && shift; fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Absolute, so that the tests have none of the toolchain on their PATH.
interpreter=$("${python[@]}" -c 'import sys; print(sys.executable)')
"$interpreter" -m pip wheel --quiet --no-index --wheel-dir "$work" "$root"
DTENSOR_WHEEL=$(echo "$work"/*.whl)
"$interpreter" -m pip install --quiet --no-index --root-user-action=ignore --target "$work/site" "$DTENSOR_WHEEL"
cd "$work"
WEED=$("$root/dev" env which weed)
export DTENSOR_WHEEL WEED
PATH=$work/site/bin:/usr/bin:/bin PYTHONPATH=$work/site:$root \
  "$interpreter" -B "$root/testing/run_unittest.py" "$tests" "$@"
