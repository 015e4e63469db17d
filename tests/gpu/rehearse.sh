#!/usr/bin/env bash
# Runs bench/gpu.sh on a tiny model with no GPU: prefixlab on the computing stand-in, and the peer on the counting
# runtime. Its checks are real, and its times mean nothing. `make check-gpu` builds what it needs.
set -euo pipefail
cd "$(dirname "$0")/../.."
built=$(realpath "${CARGO_TARGET_DIR:-target}/release")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cat >"$work/prefixlab" <<END
#!/bin/sh
exec env -u LD_PRELOAD LD_LIBRARY_PATH="$built/stand-ins/computing" "$built/prefixlab" "\$@"
END
chmod +x "$work/prefixlab"
export PREFIXLAB_BIN=$work PYTHON=$PWD/.tools/peer/bin/python SHAPE=tiny REPORT=$work/report.md
rehearse() { LD_PRELOAD=$built/stand-ins/counting/libcuda.so.1 bench/gpu.sh --scale 0.25 "$@"; }

rehearse --jobs score robust train4 paper-pgd textbugger
grep -q '^Every check passed' "$REPORT"
[ "$(grep -c '[0-9]x |' "$REPORT")" = 4 ]

# With a wrong kernel it must fail.
if STAND_IN_FAULT=flash-scale rehearse --jobs collect >/dev/null 2>&1; then exit 1; fi
grep -q '^FAILED: Against the CPU' "$REPORT"
