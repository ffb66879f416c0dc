#!/bin/bash
# Tunes a small network on scikit-learn's digits: on Slurm if a cluster is reachable, otherwise on this machine.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/environment.sh
activate_environment demo

# Debian's packages install sbatch even if no cluster is configured, so also check that sinfo succeeds.
if ! { command -v sbatch && timeout 20 sinfo; } >/dev/null 2>&1; then
  echo "No Slurm controller is reachable, so the trials run on this machine (HOPT_BACKEND=local)."
  export HOPT_BACKEND=local
fi
python scripts/examples/digits.py "$@"
echo
hopt best runs/digits
