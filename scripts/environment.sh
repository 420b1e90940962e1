#!/usr/bin/env bash
# Finds or makes the Python environments of the Makefile's targets. Run from the repository root.
#
#   environment.sh install DIR [EXTRA...]   Installs the checkout into DIR, making it if need be.
#   environment.sh ambient [PACKAGE...]     Prints a Python on PATH that needs no install, if any.
#                                           Says what each one that it refuses lacks.
#   environment.sh has-gpu                  Succeeds on a machine with an NVIDIA GPU.
#   environment.sh gpu-workers              Prints how many test processes can share the machine.
#
# PYTHON names the interpreter to try first. LOWER_BOUNDS=1 installs the oldest supported versions.
# PINS names a file of constraints for pip.
set -euo pipefail

driver_version() {
  nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -oE '^[0-9]+'
}

has_gpu() { [[ -n $(driver_version) ]]; }

# One for each core, up to 16, and with 2 GiB of the GPU's memory each.
gpu_workers() {
  local workers free_mib
  workers=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
  # A card that shares the host's memory gives no number.
  free_mib=$(nvidia-smi --query-gpu=memory.free --format=csv,noheader 2>/dev/null |
    grep -m1 -oE '^[0-9]+') || free_mib=32768
  ((workers <= free_mib / 2048)) || workers=$((free_mib / 2048))
  echo $((workers > 16 ? 16 : workers < 1 ? 1 : workers))
}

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
  "$venv/bin/python" -m pip install -qq --editable ".${extras:+[$extras]}" $pins ${PINS:+-c "$PINS"}
}

ambient() {
  local python prefix gpu=0 refused=none
  if has_gpu; then gpu=1; fi
  for python in ${PYTHON:+"$PYTHON"} python3 python; do
    is_recent "$python" || continue
    prefix=$("$python" -c 'import sys; print(sys.prefix)')
    [[ $prefix != "$refused" ]] || continue # The same one under another name.
    if GPU=$gpu "$python" - "$@" <<'PYTHON'; then
import configparser
import importlib.metadata
import importlib.util
import os
import re
import sys


def order(version):
    """1.2 equals 1.2.0, and comes after 1.2.0rc1 and 1.2.0.dev1."""
    release, rest = re.match(r"(\d+(?:\.\d+)*)?(.*)", version).groups("0")
    numbers = [int(number) for number in release.split(".")]
    return numbers + [0] * (8 - len(numbers)), not re.match(r"\.?(a|b|rc|dev)", rest)


def bounds(requirements):
    return dict(line.split(",")[0].partition(">=")[::2] for line in requirements.split())


config = configparser.ConfigParser()
config.read("setup.cfg")
tools = bounds(config["options.extras_require"]["test"])
wanted = bounds(config["options"]["install_requires"]) | {x: tools.get(x) for x in sys.argv[1:]}
faults = []
for name, oldest in wanted.items():
    try:
        installed = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        faults.append(f"{name} is not installed")
    else:
        if oldest and order(installed) < order(oldest):
            faults.append(f"{name} is {installed}, and setup.cfg asks for {oldest} or later")
plugin = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
if os.environ["GPU"] == "1" and not plugin:
    faults.append("JAX's CUDA plugin is not installed")
if faults:
    sys.exit("\n  ".join([f"Not using {sys.executable}:", *faults]))
PYTHON
      echo "$python"
      return
    fi
    refused=$prefix
  done
  return 1
}

command=${1:-}
case $command in
  install | ambient | has-gpu | gpu-workers) shift && "${command/-/_}" "$@" ;;
  *) echo "usage: $0 install DIR [EXTRA...] | ambient [PACKAGE...] | has-gpu | gpu-workers" >&2 &&
    exit 2 ;;
esac
