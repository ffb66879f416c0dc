"""Validates a study, creates its directory and submits its workers. A failed launch leaves no files or jobs."""

from __future__ import annotations

import os
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from hopt.backends import create_backend
from hopt.backends.slurm.output_parser import get_array_id
from hopt.backends.slurm.partition_limits import validate_partition_limits
from hopt.backends.slurm.sbatch_script import render_worker_script
from hopt.control.study import Study
from hopt.errors import HoptError, SettingError
from hopt.jobs.submission import submit_missing_workers
from hopt.launch.launch_summary import format_first_trials, format_summary
from hopt.launch.study_spec import StudySpec
from hopt.launch.warm_start import load_warm_start_trials
from hopt.launch.worker_sizing import get_job_count, size_workers
from hopt.options.cluster_settings import build_cluster_settings
from hopt.store.code_snapshot import create_snapshot
from hopt.store.settings import MAX_TRIALS, StudySettings
from hopt.store.store import Store
from hopt.store.study_directory import StudyDirectory
from hopt.store.warm_start_file import serialize_warm_start_trials
from hopt.util.files import create_version_directory, list_versions, write_file_atomically
from hopt.util.formatting import format_count
from hopt.util.validation import parse_bool, validate_single_line

_USED_VERSION_PREFIX = ".used-"
_MAX_NAME_BYTES = 200


def launch_study(spec: StudySpec) -> Study | None:
    """Return the study once it is submitted or, on the local backend, once it ends. A dry run returns None."""
    settings, launch_values = _build_settings(spec)
    settings, warnings = size_workers(settings, spec.search.nb_workers)
    warm_start_content, serialized_optuna_objects = _serialize_sampler_inputs(spec, settings)
    parent_directory = Path(os.path.realpath(os.path.expanduser(spec.log_path))) / settings.name
    validate_single_line("log_path", parent_directory)
    script = (
        _validate_slurm_request(settings, parent_directory, spec.search.dry_run) if settings.backend == "slurm" else ""
    )
    _print_lines(*format_summary(settings))
    if spec.search.dry_run:
        _print_lines(
            *warnings.values(), script, *format_first_trials(settings), "Dry run: nothing was written or queued."
        )
        return None
    with _create_study_directory(parent_directory) as (directory, version):
        settings = replace(settings, first_exp_number=_get_first_exp_number(parent_directory, version))
        file_contents = {
            directory.launch_values_path: launch_values,
            directory.warm_start_path: warm_start_content,
            directory.optuna_objects_path: serialized_optuna_objects,
        }
        store = _write_study(directory, settings, file_contents)
        for topic, text in warnings.items():
            store.add_warning(topic, text)
        job_ids = submit_missing_workers(store, create_backend(store))
    backend_description = (
        "on this machine" if settings.backend == "local" else f"as Slurm job {get_array_id(job_ids[0])}"
    )
    _print_lines(
        *store.state.warnings.values(),
        f"Started {format_count(len(job_ids), 'worker')} {backend_description}.",
        f"Monitor the study with: hopt status {shlex.quote(str(store.path))}",
    )
    study = Study(store.path)
    if settings.backend == "local":
        study.supervise_local_workers()
    return study


def _build_settings(spec: StudySpec) -> tuple[StudySettings, bytes | None]:
    """Return the settings, except for the worker count, and the content of launch.pkl."""
    name = validate_single_line("job_name", spec.name)
    is_outside_log_path = name.startswith("/") or {".", ".."} & set(name.split("/"))
    if not name.strip() or is_outside_log_path or len(name.encode()) > _MAX_NAME_BYTES:
        raise SettingError(f"job_name {name!r} cannot name a directory under log_path. Choose a short, relative name.")
    settings = replace(
        build_cluster_settings(spec.cluster, name, spec.display_name, spec.sbatch_comments),
        id=os.urandom(6).hex(),
        created_at=time.time(),
        search=spec.search.build_settings(spec.strategy, spec.space),
        should_auto_resubmit=parse_bool("enable_auto_resubmit", spec.search.enable_auto_resubmit),
        gpu_ids=spec.gpu_ids,
    )
    program, runtime, launch_values = spec.resolve_program(settings)
    if not spec.cluster.freeze_code:
        runtime = replace(runtime, code_roots=[])
    return replace(settings, program=program, runtime=runtime), launch_values


def _serialize_sampler_inputs(spec: StudySpec, settings: StudySettings) -> tuple[bytes | None, bytes | None]:
    """Return the contents of earlier.json and optuna.pkl; None for a file that is not needed."""
    search, warm_start_content, serialized_optuna_objects = spec.search, None, None
    if search.learn_from is not None:
        warm_start_content = serialize_warm_start_trials(load_warm_start_trials(search.learn_from, settings.search))
    if search.sampler is not None or search.pruner is not None:
        from hopt.search.optuna_objects import serialize_optuna_objects

        serialized_optuna_objects = serialize_optuna_objects(search.sampler, search.pruner)
    return warm_start_content, serialized_optuna_objects


def _validate_slurm_request(settings: StudySettings, parent_directory: Path, is_dry_run: bool) -> str:
    """Return the sbatch script, whose rendering also validates the directives."""
    script = render_worker_script(parent_directory / "version_N", settings, get_job_count(settings))
    if not is_dry_run and not shutil.which("sbatch"):
        raise HoptError(
            "There is no sbatch on this machine. To run the trials locally, set cluster.backend = 'local' or "
            "HOPT_BACKEND=local, or pass --local to `hopt run`."
        )
    validate_partition_limits(settings.resources)
    return script


@contextmanager
def _create_study_directory(parent_directory: Path) -> Iterator[tuple[StudyDirectory, int]]:
    """Yield a new directory and its version, and delete the directory if the block raises.

    A marker file prevents the reuse of a version whose directory was deleted later.
    """
    directory = marker_path = None
    try:
        version = create_version_directory(
            parent_directory, max(list_versions(parent_directory, _USED_VERSION_PREFIX), default=-1) + 1
        )
        directory = StudyDirectory(parent_directory / f"version_{version}")
        marker_path = parent_directory / f"{_USED_VERSION_PREFIX}{version}"
        marker_path.touch()
        yield directory, version
    except BaseException as error:
        if directory and marker_path:
            with suppress(HoptError, OSError):
                Study(directory.path).cancel()
            shutil.rmtree(directory.path, ignore_errors=True)
            with suppress(OSError):
                marker_path.unlink()
                parent_directory.rmdir()
        if isinstance(error, OSError):
            raise HoptError(
                f"The study cannot be written under {parent_directory}: {error}. Choose a writable log_path, "
                "on a file system with hard links and free space."
            ) from None
        raise


def _get_first_exp_number(parent_directory: Path, version: int) -> int:
    has_test_tube_trials = (parent_directory / "slurm_scripts").exists()  # test-tube numbered its trials from 0
    return (version + has_test_tube_trials) * MAX_TRIALS


def _write_study(directory: StudyDirectory, settings: StudySettings, file_contents: dict[Path, bytes | None]) -> Store:
    if settings.runtime.code_roots:
        create_snapshot(settings.runtime.code_roots, directory.get_snapshot_directory(0))
    directory.job_log_directory.mkdir()
    for path, content in file_contents.items():
        if content is not None:
            write_file_atomically(path, content)
    settings.save(directory.settings_path)
    return Store(directory.path)


def _print_lines(*lines: str) -> None:
    print(*lines, sep="\n", flush=True)
