#!/usr/bin/env bash
# Finds or makes the Python environments of the Makefile's targets. Run from the repository root.
#
#   environment.sh install DIR [EXTRA...]   Installs the checkout into DIR, making it if need be.
#   environment.sh ambient [PACKAGE...]     Prints a Python on PATH that needs no install, if any.
#   environment.sh has-gpu                  Succeeds on a machine with an NVIDIA GPU.
#
# PYTHON names the interpreter to try first. LOWER_BOUNDS=1 installs the oldest supported versions.
set -euo pipefail

driver_version() {
  nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -oE '^[0-9]+'
}

has_gpu() { [[ -n $(driver_version) ]]; }

is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; }

find_python() {
  local python
  for python in ${PYTHON:+"$PYTHON"} python3 python3.12 python3.13 python3.14 python \
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python; do
    if is_recent "$python"; then
      echo "$python"
      return
    fi
  done
  if command -v uv >/dev/null; then
    uv python install 3.12 >&2 && uv python find 3.12 && return
  fi
  echo "maskattn needs Python 3.12 or later. Install it or uv, or set PYTHON=/path/to/python." >&2
  return 1
}

# Prints the run-time requirements of setup.cfg, pinned to their lower bounds.
lower_bounds() {
  "$1" - <<'PYTHON'
import configparser

config = configparser.ConfigParser()
config.read("setup.cfg")
print(config["options"]["install_requires"].replace(">=", "=="))
PYTHON
}

install() {
  local venv=$1 python extra extras="" cuda="" pins=""
  shift
  if has_gpu; then
    # CUDA 13 needs driver 580.
    if (($(driver_version) >= 580)); then cuda=cuda13; else cuda=cuda12; fi
  fi
  for extra in "$@" $cuda; do
    # The offline extra brings the CUDA 13 plugin, and JAX can load only one.
    [[ $extra == offline && $cuda == cuda12 ]] || extras=${extras:+$extras,}$extra
  done
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    python=$(find_python)
    "$python" -m venv "$venv"
  fi
  [[ ${LOWER_BOUNDS:-} != 1 ]] || pins=$(lower_bounds "$venv/bin/python")
  echo "Installing .${extras:+[$extras]} into $venv; the first time takes a few minutes." >&2
  # shellcheck disable=SC2086  # Each pin is a word of its own.
  "$venv/bin/python" -m pip install -qq --editable ".${extras:+[$extras]}" $pins
}

ambient() {
  local python gpu=0
  if has_gpu; then gpu=1; fi
  for python in ${PYTHON:+"$PYTHON"} python3 python; do
    is_recent "$python" || continue
    # shellcheck disable=SC2046  # Each pin is a word of its own.
    if GPU=$gpu "$python" - "$@" $(lower_bounds "$python") <<'PYTHON' 2>/dev/null; then
import importlib.metadata
import importlib.util
import os
import re
import sys


def release(version):
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


for requirement in sys.argv[1:]:
    name, _, oldest = requirement.partition("==")
    installed = importlib.metadata.version(name)
    # The other bounds say what CI tests, and an older version of those may well do.
    if name in ("jax", "jaxlib") and release(installed) < release(oldest):
        sys.exit(1)
plugin = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
sys.exit(os.environ["GPU"] == "1" and not plugin)
PYTHON
      echo "$python"
      return
    fi
  done
  return 1
}

command=${1:-}
case $command in
  install | ambient | has-gpu) shift && "${command/-/_}" "$@" ;;
  *) echo "usage: $0 install DIR [EXTRA...] | ambient [PACKAGE...] | has-gpu" >&2 && exit 2 ;;
esac
