# How the lanes get their environments and their builds.

oldest_jax() { sed -n 's/^ *"jax>=\([0-9.]*\)",$/\1/p' pyproject.toml; }

# PYTHON if it is set, else the newest that is on the PATH or in pyenv and can make an environment.
newest_python() {
  [[ -z ${PYTHON:-} ]] || { echo "$PYTHON"; return; }
  local python
  for python in $(compgen -c python3 | grep -E '^python3(\.[0-9]+)?$') "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python3; do
    "$python" -c "import ensurepip, sys; print('%d.%d.%d' % sys.version_info[:3], sys.executable)" 2> /dev/null || true
  done | sort -V | tail -1 | cut -d' ' -f2-
}

need_debian_package() {
  command -v "$1" > /dev/null || { apt-get update -qq && apt-get install -y -qq "$2"; } > /dev/null ||
    fail "This lane needs $1, from the package $2."
}

# Every cache knows its entries by their content, so none can make a lane pass that would fail without it.
use_caches() {
  need_debian_package ccache ccache
  export CCACHE_DIR=$cache/ccache UV_CACHE_DIR=$cache/uv
  export CMAKE_CXX_COMPILER_LAUNCHER=$checkout/.ci/cached-compile CMAKE_CUDA_COMPILER_LAUNCHER=$checkout/.ci/cached-compile
  export JAX_ENABLE_COMPILATION_CACHE=true JAX_COMPILATION_CACHE_DIR=$cache/jax JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
  mkdir -p "$cache/jax"
  find "$cache/jax" -type f -atime +14 -delete
}

# A new environment with this name, of the Python that is given or else of python3.
# uv fills one in a tenth of pip's time.
enter_new_environment() {
  use_caches
  [[ -x $scratch/tools/bin/uv ]] || python3 -m pip install -q --target "$scratch/tools" "uv>=0.9" 2> "$scratch/pip.log" ||
    fail "$(cat "$scratch/pip.log")"
  uv venv -q --seed --python "$("${2:-python3}" -c "import sys; print(sys.executable)")" "$scratch/$1"
  source "$scratch/$1/bin/activate"
}

uv() { "$scratch/tools/bin/uv" "$@"; }

# Installs what these extras of pyproject.toml list, on the oldest jax that we support, and not the package.
install_requirements() {
  uv pip install -q -r pyproject.toml "${@/#/--extra=}" "jax==$(oldest_jax)" "jaxlib==$(oldest_jax)"
}

# Builds the checkout anew and in isolation, with these options of uv's.
install_package() { uv pip install --no-deps --reinstall-package infiniops-jax "$@" .; }

# Installs the checkout, or INFINIOPS_WHEEL, beside the packages of a host that has no network.
install_offline() {
  [[ -d $scratch/site ]] || INFINIOPS_CUDA=ON python3 -m pip install -q --no-index --no-deps \
    --no-build-isolation --target "$scratch/site" "${INFINIOPS_WHEEL:-.}"
  # The safe path keeps the bare source tree from hiding what was installed.
  export PYTHONPATH=$scratch/site${PYTHONPATH:+:$PYTHONPATH} PYTHONSAFEPATH=1
}

# The command after the first argument must fail, and say that text, however its lines are wrapped.
expect_refusal() {
  "${@:2}" &> "$scratch/refused.log" && fail "The build did not stop with '$1'."
  tr -s ' \n' ' ' < "$scratch/refused.log" | grep "$1" > /dev/null ||
    fail "The build stopped without saying '$1': $(cat "$scratch/refused.log")"
}
