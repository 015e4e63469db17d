#!/usr/bin/env bash
# Installs a wheel, or anything else that pip takes, into a new environment outside the checkout. There it holds the
# installed command to transformers and PEFT. It downloads torch with its CUDA libraries, and SmolLM2-135M.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -m venv "$work/venv"
"$work/venv/bin/pip" install --quiet --no-compile "$@" transformers==5.27.1 peft==0.22.0 jsonschema==4.* pytest==9.*
cd "$work"
PATH="$work/venv/bin:$PATH" env -u LD_LIBRARY_PATH -u LIBTORCH \
    python -m pytest --quiet -p no:cacheprovider --basetemp "$work/tests" "$here"
