#!/usr/bin/env bash
# From a fresh machine to a result.
#   ./run.sh                  train config/shuffle.py
#   ./run.sh ARGS ...         python train.py ARGS ...
#   ./run.sh test [ARGS ...]  run the tests
# PYTHON names the interpreter that the virtual environment is made from.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
python="$here/.venv/bin/python"

install() {  # skipped while the requirements are as they were last installed
    local stamp="$here/.venv/$1.installed"
    cat "$here"/requirements*.txt | cmp -s - "$stamp" && return
    [ -x "$here/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$here/.venv"
    echo "installing $1 into .venv"
    "$python" -m pip install --quiet -r "$here/$1"
    cat "$here"/requirements*.txt >"$stamp"
}

if [ "${1:-}" = test ]; then
    install requirements-dev.txt
    cd "$here"
    exec "$python" -m pytest "${@:2}"
fi

install requirements.txt
[ $# -gt 0 ] || set -- config/shuffle.py

# train.py exits with 3 if, and only if, the download fails. It never changes dataset itself.
status=0
"$python" "$here/train.py" "$@" || status=$?
if [ $status -ne 3 ] || [[ "$*" == *--init_from=resume* ]]; then
    exit $status
fi
echo "Shakespeare could not be downloaded, so this run uses pydoc (Python's manual) instead."
echo "Its score is not comparable with any Shakespeare figure."
exec "$python" "$here/train.py" "$@" --dataset=pydoc
