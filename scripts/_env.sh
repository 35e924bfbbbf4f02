# Sourced by the other scripts: moves to the checkout's root and puts uv on PATH, installing it if need be.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PATH="$PWD/.tools/uv/bin:$PATH"
if [ ! -x .tools/uv/bin/uv ]; then
  rm -rf .tools/uv
  if own=$(command -v uv); then # scripts/isolated drops the user's PATH, and some tests need uv
    mkdir -p .tools/uv/bin
    ln -s "$own" .tools/uv/bin/uv
  else
    echo "Installing uv into .tools/uv" >&2
    python3 -m venv .tools/uv
    .tools/uv/bin/pip install --quiet uv
  fi
fi

# Makes .venv hold this checkout at the locked versions. Arguments are those of `uv pip install`.
install() {
  [ -x .venv/bin/python ] || uv venv --quiet --python python3 .venv
  uv pip install --quiet --python .venv --constraint requirements.lock "$@"
  export PATH="$PWD/.venv/bin:$PATH"
}
