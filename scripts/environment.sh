# Sourced by demo.sh and test.sh: creates .venv with torch and the hopt extras named by $1, and activates it.
activate_environment() {
  [[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
  . .venv/bin/activate
  local stamp_file=.venv/installed-$1 expected_checksum
  expected_checksum=$(cksum <setup.cfg)
  [[ $(cat "$stamp_file" 2>/dev/null) == "$expected_checksum" ]] && return
  echo "Installing hopt[$1] into .venv ..."
  python -c 'import torch' 2>/dev/null || pip install --quiet torch==2.13.0
  pip install --quiet --editable ".[$1]"
  echo "$expected_checksum" >"$stamp_file"
}
