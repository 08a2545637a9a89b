#!/usr/bin/env bash
# From your own text, binarised data or trained runs to tables. See docs/pipelines.md.
set -euo pipefail
here=$(dirname -- "$(realpath -- "$0")")
exec "$here/../stages/run.sh" "$here/settings.ini" "$@"
