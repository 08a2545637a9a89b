#!/usr/bin/env bash
# Starts the pipeline with $PYTHON, else with the checkout's .venv, else with python3.
set -euo pipefail
here=$(dirname -- "$(realpath -- "$0")")
python=$here/../../.venv/bin/python
[[ -x $python ]] || python=python3
python=${PYTHON:-$python}
if ! "$python" -c 'import fairseq_wumbr_hook, importlib.util as u; assert all(map(u.find_spec, ("matplotlib", "pooch")))' 2>/dev/null; then
    echo "error: $python lacks fairseq_wumbr, or its extras examples and plot; run 'make install', or set PYTHON" >&2
    exit 1
fi
exec "$python" "$here/pipeline.py" "$@"
