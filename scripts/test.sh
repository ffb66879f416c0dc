#!/bin/bash
# Runs every check. As root on Debian it installs Slurm and Chromium; otherwise it skips the tests that require them.
#
#   scripts/test.sh [PYTEST ARGUMENTS]     ruff, mypy, import-linter, the docs and the tests
#   scripts/test.sh --newer-slurm [...]    the Slurm tests on Debian 13's Slurm 24.11 (root, Debian)
#   scripts/test.sh --nfs                  the store on two clients of a real NFS server (root, Debian 12, x86-64)
#   scripts/test.sh --slow [...]           the tests with large downloads: PaddlePaddle, other Pythons, test-tube
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/environment.sh
activate_environment dev

if [[ $EUID == 0 && -e /etc/debian_version ]]; then
  ACCOUNTING=1 scripts/slurm-lab install
  if ! command -v chromium >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium >/dev/null
  fi
else
  echo "Not running as root on Debian: skipping the tests that start a Slurm cluster. To run them, use root on a Debian machine or VM."
fi

# Most tests spend their time waiting for Slurm, so the default process count may exceed the core count.
pytest_command=(python -m pytest -n "${JOBS:-6}" --dist worksteal -ra)
case ${1:-} in
  --newer-slurm)
    # The packaging tests require a network, which the chroot lacks. The submit-limit test requires slurmdbd,
    # which fails to start with Debian 13's MariaDB.
    exec scripts/newer-slurm .cache/debian13 "${pytest_command[@]}" -m 'slurm and not slow' \
      --deselect tests/slurm/test_packaging.py \
      --deselect tests/slurm/test_launch.py::test_study_under_submit_limit_completes_all_trials "${@:2}" ;;
  --nfs) exec scripts/nfs-lab .cache/nfs "$(command -v python)" "$PWD/scripts/nfs_check.py" "${@:2}" ;;
  --slow) exec "${pytest_command[@]}" -m slow "${@:2}" ;;
esac
ruff check .
ruff format --check .
mypy
lint-imports
sphinx-build -q -W -E docs docs/_build
"${pytest_command[@]}" -m 'not slow' "$@"
