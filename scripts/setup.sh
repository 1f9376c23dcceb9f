# Sourced by the other scripts. Moves to the checkout's root and defines `use_environment`.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

find_python() {
    local candidate
    for candidate in "${PYTHON:-}" python3 python3.13 python3.12 python3.11 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "birchdb needs Python 3.11 or newer. Install it, or set PYTHON to its path." >&2
    return 1
}

# use_environment EXTRAS: activate .venv, with birchdb and these extras installed in it.
# Installs again only when pyproject.toml has changed.
use_environment() {
    local python installed=".venv/installed-$1"
    if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
        python=$(find_python)
        "$python" -m venv --clear .venv
    fi
    export PATH="$PWD/.venv/bin:$PATH"
    if ! cmp -s pyproject.toml "$installed"; then
        echo "Installing birchdb[$1] into .venv ..." >&2
        python -m pip install --quiet --disable-pip-version-check --no-compile -e ".[$1]"
        cp pyproject.toml "$installed"
    fi
    # Without bytecode, every process would compile the libraries that it imports.
    unset PYTHONDONTWRITEBYTECODE
}
