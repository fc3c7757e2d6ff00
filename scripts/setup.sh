# Sourced by the other scripts: installs the project, into .venv unless an environment is active.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [[ -z ${VIRTUAL_ENV:-} ]]; then
  [[ -d .venv ]] || python3 -m venv .venv
  source .venv/bin/activate
fi

pip=(python -m pip)
command -v uv > /dev/null && pip=(uv pip) # several times as fast

# PyPI's torch brings gigabytes of CUDA. Without a GPU, take a CPU build: one that pip already sees, or PyTorch's.
if ! command -v nvidia-smi > /dev/null && ! python -c "import importlib.metadata as m; m.version('torch')" 2> /dev/null; then
  cpu_build=$(python -m pip index versions torch 2> /dev/null | grep -oE '2\.1[1-4]\.[0-9]+\+cpu' | head -1 || true)
  if [[ -n $cpu_build ]]; then
    torch=("torch==$cpu_build")
  else
    torch=(--retries 1 --index-url https://download.pytorch.org/whl/cpu "torch>=2.11,<2.15")
  fi
  wheels=$(mktemp -d) # uv does not read pip's settings, so pip fetches the file
  if python -m pip download -q --no-deps -d "$wheels" "${torch[@]}"; then
    "${pip[@]}" install -q "$wheels"/torch-*.whl
  else
    echo "No CPU build of torch is at hand; taking the default one."
  fi
  rm -r "$wheels"
fi

wanted=$(pwd && cat pyproject.toml)
if [[ $wanted != "$(cat "$VIRTUAL_ENV/bitmtp-installed" 2> /dev/null)" ]]; then
  echo "Installing BitMTP and its dependencies into $VIRTUAL_ENV; this may take a few minutes."
  "${pip[@]}" install -q -e ".[dev]"
  echo "$wanted" > "$VIRTUAL_ENV/bitmtp-installed"
fi
