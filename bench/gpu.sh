#!/usr/bin/env bash
# Checks prefixlab on a GPU within 8 minutes, with no cargo and no network, and writes one report that you can send us.
# It runs the workers' own check, training, attacks and tuning against the CPU's results, a second run that must repeat the first,
# and the speed table. It needs the two built binaries and a Python with torch 2.11, transformers and peft.
#
#   PREFIXLAB_BIN  the folder with prefixlab and prefixlab-worker (target/release)
#   PYTHON         that Python (python3)
#   DEVICE         the device to check (cuda:0)
#   SHAPE          the model to time: gpt2-medium, distilgpt2 or tiny (gpt2-medium)
#   REPORT         the file to write (gpu-report.md)
#
# Arguments go to speed.py, for example: bench/gpu.sh --jobs score train4
set -euo pipefail
bench=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
device=${DEVICE:-cuda:0}
shape=${SHAPE:-gpt2-medium}
report=${REPORT:-gpu-report.md}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Every sweep and every run of the peer is stopped at this time. On a slow machine the speed table ends early.
BENCH_DEADLINE=$(($(date +%s) + 465))
# The binaries may have been built elsewhere, so they use this Python's libtorch.
libraries=$("$python" -c 'import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec("torch").origin).with_name("lib"))')
export BENCH_DEADLINE LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} HF_HUB_OFFLINE=1
export PREFIXLAB_BIN=${PREFIXLAB_BIN:-$bench/../target/release} PREFIXLAB_CACHE=$work/cache PREFIXLAB_DIR=$work/lab

# A part that fails does not stop the others, so that the report shows as much as it can.
failed=()
part() {
    printf '\n## %s\n\n' "$1"
    "${@:2}" || failed+=("$1")
}

machine() {
    local status=0
    echo '```'
    "$PREFIXLAB_BIN/prefixlab" --version
    "$python" -c 'import importlib.metadata as m; print(*(f"{p} {m.version(p)}" for p in ["torch", "transformers", "peft"]))'
    if command -v nvidia-smi >/dev/null; then
        nvidia-smi --query-gpu=name,driver_version,compute_cap,memory.total,memory.used,utilization.gpu --format=csv
    fi
    ("$PREFIXLAB_BIN/prefixlab" doctor --device "$device" || true) | grep -E "^\S+ +($device|devices) " | tee "$work/doctor"
    grep -q '^ok' "$work/doctor" || status=1
    echo '```'
    return $status
}

everything() {
    local checked=distilgpt2
    [ "$shape" != tiny ] || checked=tiny
    echo "# prefixlab on $device, $(date -u +%F)"
    part "The machine" machine
    "$python" "$bench/random_world.py" "$work" "$checked" "$shape" || failed+=("Writing the models")
    part "Against the CPU" "$python" "$bench/against_cpu.py" "$work" "$checked" "$device"
    part Speed "$python" "$bench/speed.py" --model "$work/$shape" --data "$work/test.jsonl" --device "$device" --scale 8 \
        --jobs score queries robust train4 train16 pgd seeds paper4 collect textbugger "$@"
    if [ ${#failed[@]} = 0 ]; then
        printf '\nEvery check passed, in %s s.\n' $SECONDS
    else
        printf '\nFAILED: %s\n' "${failed[@]}"
        return 1
    fi
}

status=0
everything "$@" 2>&1 | tee "$report" || status=1
echo "This is also in $report." >&2
exit $status
