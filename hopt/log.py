"""``Experiment``: test-tube's logger of tags, metrics and images, with test-tube's file names and formats."""

from __future__ import annotations

import atexit
import csv
import io
import json
import os
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime, timezone
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hopt.errors import require_extra
from hopt.trial.context import get_current_context
from hopt.util.files import create_version_directory, write_file_atomically

_WRITER_ATTRIBUTES = ("_rows", "_events", "_summary_writer")  # Each is a cached property with an open file.
_IMAGE_EXTENSIONS = {"jpeg": "jpeg", "jpg": "jpg", "png_": "png"}  # Each key is a substring of a metric's name.
_experiment_counts: Counter[str] = Counter()  # Counts this attempt's experiments by parent directory.


class Experiment:
    """Logs to ``<save_dir>/<name>/version_N``. Without ``version``, N is the next unused number.

    Rows and tags are written immediately. With ``debug``, or a ``rank`` above 0, nothing is written. The methods of
    TensorBoard's ``SummaryWriter`` (``add_image``, ``add_histogram``, ...) are also available.
    """

    # Stored pickles contain the names of all instance attributes, including the private ones: do not rename them.
    def __init__(
        self,
        save_dir: str | os.PathLike[str] | None = None,
        name: str = "default",
        debug: bool = False,
        version: int | str | None = None,
        autosave: bool = False,
        description: str | None = None,
        create_git_tag: bool = False,
        rank: int = 0,
        **writer_options: Any,
    ) -> None:
        self.save_dir, self.name, self.debug, self.version = save_dir, name, debug, version
        self.autosave, self.description, self.create_git_tag, self.rank = autosave, description, create_git_tag, rank
        self.created_at = _format_current_time()
        self.tags: dict[str, Any] = {}
        self.metrics: list[dict[str, Any]] = []
        self._root = os.path.abspath("test_tube_data" if save_dir is None else save_dir)
        self._columns: dict[str, None] = {}
        self._writer_options = writer_options
        if not debug and version is None:
            self.version = _allocate_version(Path(self._root, name))
        self.exp_hash = f"{name}_v{self.version}"
        self._folder = Path(self.get_data_path(name, self.version))
        self.log_dir = self.get_tensorboardx_path(name, self.version)
        if not debug:
            self._open_directory()

    def tag(self, tag_dict: Mapping[str, Any]) -> None:
        """Add ``tag_dict`` to ``meta_tags.csv``."""
        if self._should_write_files:
            self.tags.update(tag_dict)
            self._write_tags()

    def argparse(self, argparser: Any) -> None:
        """Add each non-callable value of the namespace ``argparser`` as a tag."""
        self.tag({name: value for name, value in vars(argparser).items() if not callable(value)})

    def add_meta_from_hyperopt(self, hypo: Any) -> None:
        for tags in hypo.get_current_trial_meta():
            self.tag(tags)

    def log(
        self, metrics_dict: Mapping[str, Any], global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Append ``metrics_dict`` to ``metrics.csv`` as one row.

        An array whose key contains ``png_`` or ``jpg`` is saved as an image.
        """
        if not self._should_write_files:
            return
        row: dict[str, Any] = {}
        step = len(self.metrics) if global_step is None else global_step
        for key, entry in metrics_dict.items():
            for name, value in entry.items() if isinstance(entry, Mapping) else [(key, entry)]:
                row[name] = self._convert_metric(str(name), value)
                if isinstance(row[name], int | float) and self._events:
                    tag = f"{key}/{name}" if isinstance(entry, Mapping) else str(name)
                    self._write_scalar(tag, row[name], step, walltime)
        row.setdefault("created_at", _format_current_time())
        self.metrics.append(row)
        if self._columns.keys() >= row.keys():
            csv.writer(self._rows).writerow(row.get(column) for column in self._columns)
        else:  # a new column changes the header, so the file is rewritten
            self._close_writers("_rows")
            self._columns.update(dict.fromkeys(row))
            rows = ([metrics.get(column) for column in self._columns] for metrics in self.metrics)
            self._write_csv("metrics.csv", self._columns, rows)

    def save(self) -> None:
        """Write ``meta.experiment`` and the tags, and flush TensorBoard's files."""
        if self._should_write_files:
            metadata = {
                "name": self.name,
                "version": self.version,
                "autosave": self.autosave,
                "description": self.description,
                "created_at": self.created_at,
                "exp_hash": self.exp_hash,
            }
            paths = {
                "tags_path": str(self._folder / "meta_tags.csv"),
                "metrics_path": str(self._folder / "metrics.csv"),
            }
            if (content := (metadata, str(self.tags))) != vars(self).get("_described"):
                write_file_atomically(self._folder / "meta.experiment", json.dumps(metadata | paths, default=str))
                self._write_tags()
                self._described = content  # Caches the last written content.
            self.flush()

    def flush(self) -> None:
        for writer in filter(None, map(vars(self).get, _WRITER_ATTRIBUTES)):
            writer.flush()

    def close(self) -> None:
        self.save()
        self._close_writers(*_WRITER_ATTRIBUTES)

    on_exit = close

    def get_data_path(self, exp_name: str, exp_version: int | str | None) -> str:
        return os.path.join(self._root, exp_name, f"version_{exp_version}")

    def get_media_path(self, exp_name: str, exp_version: int | str | None) -> str:
        return os.path.join(self.get_data_path(exp_name, exp_version), "media")

    def get_tensorboardx_path(self, exp_name: str, exp_version: int | str | None) -> str:
        return os.path.join(self.get_data_path(exp_name, exp_version), "tf")

    def get_tensorboardx_scalars_path(self, exp_name: str, exp_version: int | str | None) -> str:
        return os.path.join(self.get_tensorboardx_path(exp_name, exp_version), "scalars.json")

    def get_meta_copy(self) -> Experiment:
        """Return ``self``. test-tube required a copy for pickling, but this class is picklable."""
        return self

    get_non_ddp_exp = get_meta_copy

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: int | None = None, walltime: float | None = None, **_: Any
    ) -> None:
        with require_extra("tensorboard"):
            import tensorboard  # noqa: F401
        if self._should_write_files:
            self._write_scalar(tag, float(scalar_value), global_step or 0, walltime)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("add_") and name != "get_logdir":
            raise AttributeError(f"Experiment has no attribute {name!r}.")
        return getattr(self._summary_writer, name) if self._should_write_files else lambda *args, **kwargs: None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _WRITER_ATTRIBUTES}

    def __enter__(self) -> Experiment:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        return f"Exp: {self.name}, v: {self.version}"

    @property
    def _should_write_files(self) -> bool:
        return not self.debug and self.rank == 0

    def _open_directory(self) -> None:
        """Create the version's directory, or load the metadata, tags and metrics that it already contains."""
        for subdirectory in ("media", "tf"):
            (self._folder / subdirectory).mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError, ValueError):
            stored_metadata = json.loads((self._folder / "meta.experiment").read_bytes())
            self.created_at, self.description = (
                stored_metadata["created_at"],
                self.description or stored_metadata["description"],
            )
        self.tags = {row["key"]: _parse_csv_value(row["value"]) for row in self._read_csv("meta_tags.csv")}
        rows = self._read_csv("metrics.csv")
        self.metrics = [{name: _parse_csv_value(text) for name, text in row.items() if text} for row in rows]
        self._columns = dict.fromkeys(rows[0] if rows else ())
        if self._should_write_files and not (self._folder / "metrics.csv").exists():
            (self._folder / "metrics.csv").touch()
        self.save()
        if self.create_git_tag:
            message = f"Test tube exp: {self.name} - {self.description or 'no description'}"
            subprocess.run(["git", "tag", "-a", f"tt_{self.exp_hash}", "-m", message], check=False)

    def _convert_metric(self, name: str, value: Any) -> Any:
        """Convert ``value`` of the metric ``name`` for the CSV file. An image is saved and replaced by its path."""
        extension = next((extension for marker, extension in _IMAGE_EXTENSIONS.items() if marker in name), None)
        if extension and getattr(value, "ndim", 0) >= 2:
            stem = name.partition("_")[2].replace("/", "_")
            return _save_image(value, self._folder / "media" / f"{stem}_{len(self.metrics)}.{extension}")
        if hasattr(value, "tolist"):
            return value.item() if sum(value.shape) == len(value.shape) else value.tolist()
        return value

    def _write_tags(self) -> None:
        self._write_csv("meta_tags.csv", ("key", "value"), self.tags.items())

    def _write_csv(self, file_name: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
        buffer = io.StringIO()
        csv.writer(buffer).writerows([header, *rows])
        write_file_atomically(self._folder / file_name, buffer.getvalue())

    def _read_csv(self, file_name: str) -> list[dict[str, str]]:
        with suppress(FileNotFoundError), open(self._folder / file_name, newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))
        return []

    def _write_scalar(self, tag: str, value: float, step: int, walltime: float | None) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=walltime or time.time(), step=int(step))
        event.summary.value.add(tag=tag, simple_value=value)
        self._events.add_event(event)

    def _close_writers(self, *attribute_names: str) -> None:
        for writer in filter(None, [vars(self).pop(name, None) for name in attribute_names]):
            writer.close()

    @cached_property
    def _rows(self) -> io.TextIOWrapper:
        """``metrics.csv``, opened for appending."""
        return open(self._folder / "metrics.csv", "a", buffering=1, newline="", encoding="utf-8")

    @cached_property
    def _events(self) -> Any:
        """TensorBoard's ``EventFileWriter``, which writes scalars without torch; None without TensorBoard."""
        if not find_spec("tensorboard"):
            return None
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        atexit.register(self.flush)
        return EventFileWriter(self.log_dir, max_queue_size=1000)

    @cached_property
    def _summary_writer(self) -> Any:
        with require_extra("torch,tensorboard"):
            from torch.utils.tensorboard import SummaryWriter
        atexit.register(self.flush)
        return SummaryWriter(self.log_dir, **self._writer_options)


def _allocate_version(parent: Path) -> int:
    """Return a new version in ``parent`` or, in a resumed trial, the version that the same call received before."""
    if not (context := get_current_context()):
        return create_version_directory(parent)
    _experiment_counts[str(parent)] += 1
    key = f"{_experiment_counts[str(parent)]} {context.spec.first_valid_attempt} {parent}"
    versions_path = context.trial_directory.path / f"hopt-experiments-{context.rank_and_world_size[0]}.json"
    versions = json.loads(versions_path.read_bytes()) if versions_path.exists() else {}
    if key not in versions:
        versions[key] = create_version_directory(parent)
        write_file_atomically(versions_path, json.dumps(versions))
    return versions[key]


def _save_image(array: Any, path: Path) -> str:
    import numpy

    with require_extra("tensorboard"):
        from PIL import Image
    pixels = numpy.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
    if pixels.dtype != numpy.uint8:
        low, high = min(0, pixels.min()), max(1, pixels.max())
        pixels = (255 * (pixels - low) / (high - low)).round().astype(numpy.uint8)
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(path)
    return str(path)


def _parse_csv_value(text: str) -> Any:
    for number_type in (int, float):
        with suppress(ValueError, TypeError):
            return number_type(text)
    return {"True": True, "False": False}.get(text, text)


def _format_current_time() -> str:
    return str(datetime.now(timezone.utc).replace(tzinfo=None))
