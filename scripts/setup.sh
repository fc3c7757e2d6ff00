# Sourced by the other scripts: installs the project, into .venv unless an environment is active.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [[ -z ${VIRTUAL_ENV:-} ]]; then
  [[ -d .venv ]] || python3 -m venv .venv
  source .venv/bin/activate
fi

# PyPI's torch brings gigabytes of CUDA. Without a GPU, take a CPU build: one that pip already sees, or PyTorch's.
if ! command -v nvidia-smi > /dev/null && ! python -c "import torch" 2> /dev/null; then
  cpu_build=$(python -m pip index versions torch 2> /dev/null | grep -oE '2\.(1[1-9]|[2-9][0-9])[0-9.]*\+cpu' | head -1 || true)
  if [[ -n $cpu_build ]]; then
    python -m pip install -q "torch==$cpu_build"
  else
    python -m pip install -q --retries 1 --index-url https://download.pytorch.org/whl/cpu "torch>=2.11" ||
      echo "No CPU build of torch is at hand; taking the default one."
  fi
fi

wanted=$(pwd && cat pyproject.toml)
if [[ $wanted != "$(cat "$VIRTUAL_ENV/bitmtp-installed" 2> /dev/null)" ]]; then
  echo "Installing BitMTP and its dependencies into $VIRTUAL_ENV; this takes a few minutes."
  python -m pip install -q -e ".[dev]"
  echo "$wanted" > "$VIRTUAL_ENV/bitmtp-installed"
fi
