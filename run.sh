#!/usr/bin/env bash
# From a fresh machine to a result.
#   ./run.sh                  train config/shuffle.py
#   ./run.sh ARGS ...         python train.py ARGS ...
#   ./run.sh test [ARGS ...]  run the tests; -m '' adds the slow ones
# PYTHON names the interpreter that the virtual environment is made from.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv="$here/.venv"
python="$venv/bin/python"
git_bash=false
case $OSTYPE in msys* | cygwin*) git_bash=true python="$venv/Scripts/python" ;; esac

fail() { echo "error: $*" >&2; exit 1; }
has() { "$1" -c "import $2" 2>/dev/null; }
origin() { "$1" -c 'import sys; print(sys.base_prefix, sys.version)'; }
supported() {  # rustbpe has no wheel for a later one
    case $("$1" --version 2>/dev/null) in "Python 3.1"[0-4].*) ;; *) return 1 ;; esac
}
has_recent_torch() {  # 2.11 or later, of any build
    case $("$python" -c 'from importlib.metadata import version; print(version("torch"))' 2>/dev/null) in
        2.1[1-9].* | 2.[2-9][0-9].* | [3-9].*) ;;
        *) return 1 ;;
    esac
}

# Run a command, pass on any signal to stop (bash would not), and wait until it has saved and ended.
stoppable() {
    if $git_bash; then  # its kill would end Python before it has saved, so let Ctrl-C reach Python directly
        "$@"
        return
    fi
    "$@" <&0 &
    local child=$! status=0
    trap 'kill "$child" 2>/dev/null || :' INT TERM HUP
    while wait "$child" && status=0 || status=$?; kill -0 "$child" 2>/dev/null; do :; done  # a signal ends a wait early
    trap - INT TERM HUP
    return $status
}

find_python() {
    for name in python3 python python3.{14..10}; do
        if supported "$name"; then echo "$name"; return; fi
    done
    fail "found no Python 3.10 to 3.14; install one, or name it: PYTHON=/path/to/python ./run.sh"
}

venv_is_good() {
    supported "$python" || return 1
    [ -z "${PYTHON:-}" ] || [ "$(origin "$PYTHON")" = "$(origin "$python")" ] || return 1
    has "$python" pip || "$python" -m ensurepip >/dev/null 2>&1
}

make_venv() {
    local base options=
    base=${PYTHON:-$(find_python)}
    if ! has "$base" ensurepip; then  # as on Colab: borrow its pip, and with it its torch
        has "$base" pip || fail "$base has neither ensurepip nor pip; on Debian or Ubuntu, apt install python3-venv"
        options="--without-pip --system-site-packages"
    fi
    [ ! -e "$venv" ] || [ -f "$venv/wanted.txt" ] || [ -f "$venv/installed.txt" ] ||
        fail "$venv will not do, and run.sh did not make it; move or delete it"
    echo "making a new .venv with $("$base" --version)"
    rm -rf "$venv"
    mkdir "$venv" && : >"$venv/wanted.txt"  # marks it as ours
    "$base" -m venv $options "$venv" || { rm -rf "$venv"; fail "$base could not make .venv; name another with PYTHON="; }
}

install() {  # the requirements in these files, unless the last install had them all
    if [ -n "${PYTHON:-}" ] && ! supported "$PYTHON"; then
        fail "PYTHON=$PYTHON is not Python 3.10 to 3.14; it says: $("$PYTHON" --version 2>&1)"
    fi
    venv_is_good || make_venv
    local wanted
    wanted=$(cd "$here" && grep -hv '^-r' "$@")
    if [ -f "$venv/installed.txt" ] && ! grep -qvxFf "$venv/installed.txt" <<<"$wanted"; then
        return
    fi
    if has_recent_torch; then  # it may have been chosen for this machine's GPU, so pip gets no version to enforce
        echo "installing into .venv, and keeping the torch that is there"
        sed 's/^torch[<>=].*/torch/' <<<"$wanted" >"$venv/wanted.txt"
    else
        echo "installing into .venv; a torch with CUDA is a download of several GB"
        echo "$wanted" >"$venv/wanted.txt"
    fi
    rm -f "$venv/installed.txt"
    stoppable "$python" -m pip install -r "$venv/wanted.txt" ||
        fail "pip failed, as above; run this again, or see docs/setup.md"
    echo "$wanted" >"$venv/installed.txt"
}

if [ "${1:-}" = test ]; then
    install requirements.txt requirements-dev.txt
    cd "$here"
    exec "$python" -m pytest "${@:2}"
fi

install requirements.txt
[ $# -gt 0 ] || set -- config/shuffle.py

# train.py exits with 3 if, and only if, the download fails. It never changes dataset itself.
status=0
stoppable "$python" "$here/train.py" "$@" || status=$?
if [ $status -ne 3 ] || [[ "$*" == *--init_from[=\ ]resume* ]]; then
    exit $status
fi
fallback=(--dataset=pydoc --scale=cpu)  # the last flag wins
echo "Shakespeare could not be downloaded, so this run uses pydoc (Python's manual) instead."
echo "That text is too short for the full-size model, so it trains the scale model, even on a GPU or with --scale=full."
echo "A config that sizes its own model, as config/quick.py does, sizes it for pydoc."
echo "The score is not comparable with any Shakespeare figure. Running: train.py $* ${fallback[*]}"
exec "$python" "$here/train.py" "$@" "${fallback[@]}"
