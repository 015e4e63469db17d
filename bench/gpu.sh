#!/usr/bin/env bash
# Checks prefixlab on a GPU, with no cargo and no network: every kind of job against the CPU's results, and then the
# speed table. It needs the two built binaries and a Python with torch 2.11, transformers and peft.
#
#   PREFIXLAB_BIN  the folder with prefixlab and prefixlab-worker (target/release)
#   PYTHON         that Python (python3)
#   DEVICE         the device to check (cuda:0)
#   SHAPE          the model to time: gpt2-medium or distilgpt2 (gpt2-medium)
#
# Arguments go to speed.py, for example: bench/gpu.sh --jobs score train4
set -euo pipefail
bench=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
device=${DEVICE:-cuda:0}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The binaries may have been built elsewhere, so they use this Python's libtorch.
libraries=$("$python" -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).with_name("lib"))')
export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} HF_HUB_OFFLINE=1

"$python" "$bench/random_world.py" "$work" distilgpt2 "${SHAPE:-gpt2-medium}"
status=0
"$python" "$bench/against_cpu.py" "$work" "$device" || status=1
echo
"$python" "$bench/speed.py" --model "$work/${SHAPE:-gpt2-medium}" --data "$work/test.jsonl" --device "$device" "$@"
exit $status
