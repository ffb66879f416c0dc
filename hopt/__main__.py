"""``python -m hopt`` is the ``hopt`` command."""

from hopt.cli import main

main()
