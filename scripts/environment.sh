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
# PINS names a file of constraints for pip. UV names a uv to install with, in place of pip.
set -euo pipefail

driver_version() {
  nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -oE '^[0-9]+'
}

has_gpu() { [[ -n $(driver_version) ]]; }

# One for each core, up to 16, and with 2 GiB of the GPU's memory each.
gpu_workers() {
  local workers free_mib
  workers=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
  # A GPU that shares the host's memory gives no number.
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

# Prints setup.cfg's run-time requirements, and those of the test extra that are named after $1.
requirements() {
  "$1" - "${@:2}" <<'PYTHON'
import configparser
import sys

config = configparser.ConfigParser()
config.read("setup.cfg")
tools = [x for x in config["options.extras_require"]["test"].split() if x.split(">")[0] in sys.argv]
print(*config["options"]["install_requires"].split(), *tools)
PYTHON
}

# Prints each of the requirements after $1 that this Python does not meet. It needs no network.
unmet() (
  python=$1 folder=$(mktemp -d)
  trap 'rm -r "$folder"' EXIT
  shift
  # An environment that uv made has no pip, but its Python may have ensurepip's wheel.
  wheel=$("$python" -c 'import ensurepip; print(ensurepip.__path__[0])' 2>/dev/null) || true
  export PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH}
  "$python" -c 'import pip' 2>/dev/null || PYTHONPATH+=:$(echo "$wheel"/_bundled/pip-*.whl)
  if "$python" -c 'import pip' 2>/dev/null; then
    # `pip check` names all unmet requirements, of a stand-in package that has only these.
    mkdir "$folder/setup.cfg-0.dist-info"
    printf '%s\n' "Name: setup.cfg" "Version: 0" "${@/#/Requires-Dist: }" \
      >"$folder/setup.cfg-0.dist-info/METADATA"
    "$python" -m pip check | sed -n 's/^setup.cfg 0 /setup.cfg /p' || true
  elif ! said=$(uv pip install --python "$python" --dry-run --offline --no-index "$@" 2>&1); then
    echo "it has no pip, and uv could not confirm its packages: $said"
  fi
)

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
  [[ ${LOWER_BOUNDS:-} != 1 ]] || pins=$(requirements "$venv/bin/python" | sed "s/>=/==/g")
  local installer=("$venv/bin/python" -m pip install -qq)
  [[ -z ${UV:-} ]] || installer=("$UV" pip install -q --python "$venv/bin/python")
  echo "Installing .${extras:+[$extras]} into $venv; the first time takes a few minutes." >&2
  # shellcheck disable=SC2086  # Each pin is a word of its own.
  "${installer[@]}" --editable ".${extras:+[$extras]}" $pins ${PINS:+-c "$PINS"}
}

has_cuda_plugin() {
  "$1" - <<'PYTHON'
from importlib.util import find_spec

raise SystemExit(not (find_spec("jax_cuda12_plugin") or find_spec("jax_cuda13_plugin")))
PYTHON
}

ambient() {
  local python prefix faults refused=none
  for python in ${PYTHON:+"$PYTHON"} python3 python; do
    is_recent "$python" || continue
    prefix=$("$python" -c 'import sys; print(sys.prefix)')
    [[ $prefix != "$refused" ]] || continue # The same one under another name.
    faults=$(
      # shellcheck disable=SC2046  # Each requirement is a word of its own.
      unmet "$python" $(requirements "$python" "$@")
      ! has_gpu || has_cuda_plugin "$python" || echo "JAX's CUDA plugin is not installed."
    )
    if [[ -z $faults ]]; then
      echo "$python"
      return
    fi
    printf 'Not using %s in %s:\n  %s\n' "$python" "$prefix" "${faults//$'\n'/$'\n'  }" >&2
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
