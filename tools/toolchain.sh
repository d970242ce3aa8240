# shellcheck shell=bash
# Creates the conda-forge environments of the .yml files on first use.

specs_of() {
  sed -n '/^dependencies:/,$s/^ *- *//p' "$1"
}

# Needs only Python with pip: py-rattler is the conda installer as a library.
create_with_rattler() {
  local root=$1 cache=$2 prefix=$3
  shift 3
  command -v python3 >/dev/null || return 1
  local pip=(python3 -m pip)
  if ! "${pip[@]}" --version >/dev/null 2>&1; then
    python3 -m venv "$cache/pip" || return 1
    pip=("$cache/pip/bin/python" -m pip)
  fi
  "${pip[@]}" install --quiet --upgrade --only-binary :all: --target "$cache/rattler" \
    'py-rattler==0.30.0' || return 1
  PYTHONPATH=$cache/rattler python3 "$root/tools/create_environment.py" "$cache" "$prefix" "$@"
}

create_environment() {
  local root=$1 cache=$2 prefix=$3 file=$4 specs installer
  mapfile -t specs < <(specs_of "$root/$file")
  echo "dev: creating the environment of $file in $prefix (2 to 3 GB, once)" >&2
  rm -rf "$prefix"
  # Unlike the others, mamba ignores SSL_CERT_FILE, which a proxy's certificate is usually named by.
  [[ -z ${SSL_CERT_FILE:-} ]] || export MAMBA_SSL_VERIFY=${MAMBA_SSL_VERIFY:-$SSL_CERT_FILE}
  for installer in micromamba "${MAMBA_EXE:-}" mamba conda "${CONDA_EXE:-}"; do
    command -v "$installer" >/dev/null || continue
    if ! CONDA_PKGS_DIRS=$cache/packages MAMBA_ROOT_PREFIX=$cache/mamba "$installer" create --yes \
      --prefix "$prefix" --override-channels --channel conda-forge "${specs[@]}" \
      >"$cache/create.log" 2>&1; then
      tail -n 30 "$cache/create.log" >&2
      echo "dev: $installer could not create it; all it said is in $cache/create.log" >&2
      return 1
    fi
    return 0
  done
  create_with_rattler "$root" "$cache" "$prefix" "${specs[@]}" >&2 && return 0
  cat >&2 <<'EOF'
dev: found no micromamba, mamba or conda, and Python with py-rattler could not stand in.
Install micromamba with this command, then run ./dev again in a new shell:

    bash <(curl -L https://micro.mamba.pm/install.sh)
EOF
  return 1
}

# Prints its prefix.
ensure_environment() {
  local root=$1 file=$2
  if [[ $(uname -sm) != "Linux x86_64" ]]; then
    echo "dev: the toolchain is for Linux on x86-64, and this is $(uname -sm)" >&2
    return 1
  fi
  local cache=${DTENSOR_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/dtensor}
  mkdir -p "$cache"
  cache=$(readlink -f "$cache")
  # Named after its pins, so that checkouts of different versions each keep their own.
  local prefix
  prefix=$cache/env-$(specs_of "$root/$file" | sha256sum | cut -c 1-12)
  if [[ ! -e $prefix/.complete ]]; then
    (
      flock 9
      [[ -e $prefix/.complete ]] || create_environment "$root" "$cache" "$prefix" "$file" || exit 1
      touch "$prefix/.complete"
    ) 9>"$cache/create.lock" || return 1
  fi
  echo "$prefix"
}

activate_toolchain() {
  local prefix
  prefix=$(ensure_environment "$1" environment.yml) || return 1
  export CONDA_PREFIX=$prefix
  # The second folder has ar, ld and the rest under the plain names that Bazel looks for.
  export PATH=$prefix/bin:$prefix/x86_64-conda-linux-gnu/bin:$PATH
  export CC=$prefix/bin/x86_64-conda-linux-gnu-gcc
  export CXX=$prefix/bin/x86_64-conda-linux-gnu-g++
  export JAVA_HOME=$prefix/lib/jvm
}
