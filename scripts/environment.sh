# Sourced by the other scripts, from the project's root. Sets `python` to an interpreter that has qconvert.
# QCONVERT_PYTHON names one that is ready; otherwise PYTHON (default: python3) makes a virtual environment.

use_environment() {  # FOLDER [EXTRA]
    if [ -n "${QCONVERT_PYTHON:-}" ]; then
        python=$QCONVERT_PYTHON
        return
    fi
    python=$PWD/$1/bin/python
    if ! cmp -s pyproject.toml "$1/installed-from"; then
        echo "setting up $1" >&2
        "${PYTHON:-python3}" -m venv "$1"
        if [ "${2:-}" = dev ]; then
            # First and alone, so that nothing else picks the version. The tests need only its CPU build.
            "$python" -m pip install --quiet torch==2.13.0
        fi
        "$python" -m pip install --quiet --editable ".${2:+[$2]}"
        cp pyproject.toml "$1/installed-from"
    fi
}
