# The lanes that need no GPU.

lane_lint() {
  enter_new_environment lint
  install_requirements lint serve
  ruff check .
  ruff format --check .
  mypy
  lint-imports --no-cache
  find csrc benchmarks/*.cc -type f -print0 | xargs -0 clang-format --dry-run --Werror
}

lane_test() {
  enter_new_environment test
  install_requirements test
  # The README's command.
  pip install -q ".[test]"
  pytest -n auto
}

# The first argument lists the extras to install, and the rest are pytest's.
compare_with_transformers() {
  enter_new_environment parity
  pip install -q --no-deps --no-compile torch==2.13.0  # pip, since its settings may name a build with no CUDA.
  install_requirements $1
  install_package -q
  OMP_NUM_THREADS=1 pytest -n auto --implementation cpu tests/parity "${@:2}"
  compare_with_speculators
}

# It comes last, since speculators needs an older transformers. Its model needs few of its other requirements.
compare_with_speculators() {
  uv pip install -q --no-deps speculators==0.9.0 hs-connectors==0.9.0
  uv pip install -q transformers==5.19.0 "datasets>=4,<=5.1.0" loguru psutil pydantic-settings rich
  python -c "import speculators"  # The tests would skip.
  OMP_NUM_THREADS=1 pytest --implementation cpu tests/parity/test_speculators.py
}

lane_parity_tiny() { compare_with_transformers "test parity" -m "not large"; }

lane_parity() {
  if nvidia-smi -L &> /dev/null; then
    install_offline
    python3 -m pytest -rP -n 4 --implementation cuda tests/parity
  else
    compare_with_transformers "test parity evals" -rP
  fi
}

# The arguments are pytest's.
test_on_the_newest_jax() {
  local python version
  python=$(newest_python)
  enter_new_environment jax-latest "$python"
  uv pip install -q -r pyproject.toml --extra test
  install_package -q
  version=$(python -c "import jax; print(jax.__version__)")
  echo "jax $version on $(python --version)"
  [[ $version != "$(oldest_jax)" ]] ||
    fail "$python gets only jax $version, the oldest supported. Put a newer Python on the PATH, or in PYTHON."
  pytest -n auto "$@"
}

lane_jax_latest_smoke() { test_on_the_newest_jax -m smoke; }

lane_jax_latest() { test_on_the_newest_jax; }

# The build that works is also that of a machine with a GPU and too old a toolkit.
lane_pruned() {
  enter_new_environment pruned
  install_requirements test
  export INFINIOPS_OPS=rms_norm
  INFINIOPS_OPS=rms_norm,softmax expect_refusal "Choose from: argmax, copy, " install_package

  local old_toolkit=$checkout/tests/pruned/old_toolkit required=-Ccmake.define.INFINIOPS_CUDA=ON
  export PATH=$old_toolkit:$PATH CUDACXX=$old_toolkit/nvcc
  expect_refusal "12.5 or later, and .*/nvcc is version 12.4" install_package $required
  NVCC_RELEASE=13.0 expect_refusal "cannot compile on this machine (error: rsqrt)" install_package $required
  NVCC_RELEASE=12.6 expect_refusal "too old for this machine's sm_120" install_package $required
  INFINIOPS_CUDA=AUTO install_package -q
  pytest tests/pruned
}

# Python is not built with the sanitizers, so their runtime is preloaded, with the C++ library whose
# exceptions it intercepts. Python never frees everything, so leaks are not reported.
lane_sanitize() {
  enter_new_environment sanitize
  install_requirements test
  CXX=g++ CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" INFINIOPS_CUDA=OFF \
    install_package -q -Ccmake.build-type=Sanitize
  export LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
  export ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
  # A finding ends the process, so pytest must not hold back what C++ prints.
  pytest -n auto --capture=sys --implementation cpu -m "smoke or arbitrary_indices"
  # The other instruction sets have other tiles, and AVX-512's masked loads are not checked.
  local others other
  others=$(python -Pc "from infiniops_jax.providers import CPU; print(*CPU.instruction_sets[:-1])")
  for other in $others; do
    INFINIOPS_CPU_ISA=$other pytest -n auto --capture=sys --implementation cpu -m smoke tests/ops
  done
}

# The ordinary build with another compiler. It takes Python's headers from the host.
lane_aarch64() {
  need_debian_package aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
  enter_new_environment aarch64
  CXX=aarch64-linux-gnu-g++ CXXFLAGS=-Werror INFINIOPS_CUDA=OFF install_package -q --target "$scratch/arm"
  local modules=("$scratch"/arm/infiniops_jax/_cpu_*.so)
  [[ ${#modules[@]} == 1 ]] || fail "Expected only the baseline module, got ${modules[*]}."
  aarch64-linux-gnu-objdump -d "${modules[0]}" | grep -c 'fmla.*\.4s' || fail "The module has no NEON code."
}

# The GPU install's build, with no nvcc on the PATH, and with what glibc 2.42 adds to math.h.
# The arguments are the environment's name, and the architectures that the module must report.
build_for_gpus() {
  enter_new_environment "$1"
  install_requirements test
  mkdir "$scratch/$1/path"
  local folder
  for folder in ${PATH//:/ }; do
    [[ ! -d $folder ]] || find "$folder/" -maxdepth 1 ! -type d ! -name nvcc -exec ln -s -t "$scratch/$1/path" {} + 2> /dev/null || true
  done
  PATH=$VIRTUAL_ENV/bin:$scratch/$1/path INFINIOPS_CUDA=ON \
    CUDAFLAGS="-Xptxas=--warn-on-spills -isystem $checkout/tests/cuda_build/glibc_2.42" \
    pip install -v . &> "$scratch/build.log" || fail "$(tail -100 "$scratch/build.log")"
  grep "CUDA compiler: .*/nvidia/cu13/bin/nvcc" "$scratch/build.log" || fail "The build did not use the compiler's wheels."
  infiniops-jax info | grep "($2)" || fail "The CUDA module did not load, or is not for $2."
}

lane_cuda_build() {
  CUDAARCHS="80;90" build_for_gpus cuda-build "80, 90a-real"
  # ptxas also says when it makes products wait for each other, or ignores setmaxnreg.
  ! grep -E "Registers are spilled|\(C75[0-9]{2}\)" "$scratch/build.log" | grep -E "attention|many_rows|SplitK|TallWeights" | grep -v Li256E ||
    fail "These kernels spill or stall, and not at head size 256."
  pytest tests/cuda_build
}

lane_cuda_build_all() { build_for_gpus cuda-build-all "80, 90a-real, 100-real, 120-real"; }

# The documented install, in pip's isolation, against torch's files alone and a stand-in for flash-attn.
lane_adapter_build() {
  enter_new_environment adapter-build
  install_requirements test
  pip install -q --no-deps --no-compile torch==2.14.1
  python tests/support/libraries.py "$(python -c "import sysconfig; print(sysconfig.get_path('purelib'))")"
  INFINIOPS_FLASH_ATTN=ON INFINIOPS_OPS=flash_attn_varlen_func,flash_attn_with_kvcache pip install -q .
  pytest tests/adapter/test_files.py
}

# Builds a wheel with the host's packages, installs it in a new folder, and runs these tests on that.
test_a_new_wheel() {
  local folder
  folder=$(mktemp -d -p "$scratch")
  INFINIOPS_CUDA=OFF INFINIOPS_FLASH_ATTN=ON python3 -m pip wheel -q --no-index --no-deps --no-build-isolation -w "$folder" .
  python3 -m pip install -q --no-index --no-deps --target "$folder/site" "$folder"/*.whl
  PYTHONPATH=$folder/site${PYTHONPATH:+:$PYTHONPATH} PYTHONSAFEPATH=1 python3 -m pytest "$@"
}

lane_flash_attn() {
  test_a_new_wheel tests/adapter
  INFINIOPS_OPS=flash_attn_with_kvcache test_a_new_wheel tests/adapter
  # A flash-attn with no library hides the real one.
  mkdir -p "$scratch/empty/flash_attn-0.dist-info"
  printf 'Name: flash-attn\nVersion: 0\n' > "$scratch/empty/flash_attn-0.dist-info/METADATA"
  export PYTHONPATH=$scratch/empty${PYTHONPATH:+:$PYTHONPATH}
  INFINIOPS_FLASH_ATTN=ON expect_refusal "is ON, but flash-attn 0 has no library" \
    python3 -m pip wheel --no-index --no-deps --no-build-isolation -w "$scratch" .
  INFINIOPS_OPS=rms_norm test_a_new_wheel tests/pruned -k "built_operator or flash_attn"
}

# Installs as users do, outside the checkout: a wheel built from the sdist, and a git URL.
lane_package() {
  enter_new_environment builder
  pip install -q build
  python -m build --outdir "$scratch/dist" . > /dev/null
  cd "$scratch"
  local source count=0
  for source in "$scratch"/dist/*.whl "git+file://$checkout"; do
    enter_new_environment "user-$((++count))"
    pip install -q "$source"
    infiniops-jax generate --prompt Hello | grep .
  done
}
