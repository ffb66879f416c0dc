"""The execution backends for workers: Slurm and the local machine."""

from __future__ import annotations

from hopt.backends.base import Backend
from hopt.store.store import Store


def create_backend(store: Store) -> Backend:
    if store.settings.backend == "slurm":
        from hopt.backends.slurm.backend import SlurmBackend

        return SlurmBackend(store)
    from hopt.backends.local import LocalBackend

    return LocalBackend(store)
