#!/usr/bin/env bash
# From raw data to tables and figures, with the settings beside this file. Try --help.
set -euo pipefail
here=$(dirname -- "$(realpath -- "$0")")
exec "$here/../stages/run.sh" "$here/settings.ini" "$@"
