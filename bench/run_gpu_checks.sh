#!/bin/bash
# Runs the tests on a GPU. Run `make test` first.
#
#   bench/run_gpu_checks.sh [plain] [delays] [sanitizer] [ranks]
#
# plain      the C++ tests, the C++ example and the Python tests
# delays     the Python tests again, with random pauses on every stream
# sanitizer  the C++ tests, and the Python tests that reach most of the CUDA code, under
#            compute-sanitizer
# ranks      both kinds of sharding under torchrun, with a rank on every GPU
#
# The Python tests with ranks use NCCL and a GPU each, as far as there are GPUs.
# The default is all four. For a build that was carried from another machine, set BUILD to the
# folder with its test programs and PYTHON to the interpreter that imports its twinmem. TESTS names
# other Python tests to run, and JOBS is how many run at once.
set -uo pipefail
cd "$(dirname "$0")/.."

build=${BUILD:-build/release/tests}
python=${PYTHON:-.venv/bin/python}
export TWINMEM_TEST_DEVICE=${TWINMEM_TEST_DEVICE:-cuda} OMP_NUM_THREADS=1
read -ra selection <<<"${TESTS:-tests/python}"
sanitized=(tests/python/runtime/test_{scenarios,habits,models,recovery,refusals}.py
  tests/python/runtime/test_{flat_buffers,fragmentation,members,subclasses}.py
  tests/python/optim/test_{other_optimizers,adam_deferred,adam_state,adam8bit}.py
  tests/python/integrations/test_{trainers,trainer_optimizer,qlora}.py
  tests/python/sharding/test_{fsdp,sharding_8bit}.py tests/python/{activations,checkpoint,disk})
[ -z "${TESTS:-}" ] || sanitized=("${selection[@]}")
jobs=${JOBS:-8}
pytest=("$python" -m pytest -q --tb=short -m "not download")
parallel=("${pytest[@]}" -n "$jobs" --dist worksteal)
# With the sanitizer's backtraces on, tensors outlive their use, and tests of freeing fail.
sanitizer=(compute-sanitizer --error-exitcode 1 --report-api-errors no --show-backtrace no)

[ -x "$build/libtorch_example" ] || cmake --build "$build/.." --target libtorch_example || exit

failed=()
check() {
  echo "== $*"
  "$@" || failed+=("$*")
}

# Runs a command under a sanitizer with ten ports of its own, and marks its lines with the job.
sanitize() {
  local job=$1
  shift
  "${sanitizer[@]}" --port $((21000 + 10 * job)) "$@" 2>&1 | sed -u "s/^/[$job] /"
}

# Deals the tests out to one sanitizer for each job. Under a single one, some of pytest-xdist's
# workers hang when they all start CUDA at once.
sanitize_python() {
  local listed job share process processes=() status=0
  # Two tests weigh the process's memory, to which the sanitizer adds its own records.
  listed=$("${pytest[@]}" --collect-only --verbosity=-1 --disable-warnings "$@" \
    -k "not two_thousand and not within_a_tenth") || {
    echo "$listed"
    return 1
  }
  for ((job = 1; job <= jobs; job++)); do
    mapfile -t share < <(grep '^tests/.*::' <<<"$listed" | split -n "r/$job/$jobs")
    ((${#share[@]} > 0)) || break
    sanitize "$job" "${pytest[@]}" "${share[@]}" &
    processes+=($!)
  done
  for process in "${processes[@]}"; do
    wait "$process" || status=1
  done
  ((${#processes[@]} > 0 && status == 0))
}

(($# > 0)) || set -- plain delays sanitizer ranks
for part in "$@"; do
  case $part in
    plain)
      check "$build/core_tests"
      check "$build/libtorch_example" "$TWINMEM_TEST_DEVICE"
      check "${parallel[@]}" "${selection[@]}"
      ;;
    delays)
      check env TWINMEM_TEST_DELAY=0.0002 "${parallel[@]}" "${selection[@]}"
      ;;
    sanitizer)
      sanitize 0 "$build/core_tests" &
      core_tests=$!
      check sanitize_python "${sanitized[@]}"
      check wait "$core_tests"
      ;;
    ranks)
      for kind in fsdp2 twinmem; do
        check env NCCL_SOCKET_IFNAME=lo "$python" -m torch.distributed.run --nproc-per-node gpu \
          --master-addr 127.0.0.1 docs/examples/sharded.py "$kind"
      done
      ;;
    *)
      echo "A part is plain, delays, sanitizer or ranks, not $part." >&2
      exit 2
      ;;
  esac
done

if ((${#failed[@]} > 0)); then
  printf 'Failed: %s\n' "${failed[@]}"
  exit 1
fi
echo "All GPU checks passed in $SECONDS s."
