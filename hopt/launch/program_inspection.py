"""Inspects the running Python process for the arguments, paths and modules with which a job reruns the program."""

from __future__ import annotations

import ast
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hopt.errors import SettingError
from hopt.store.code_snapshot import find_project_root
from hopt.util.files import BOOT_PATH, is_inside

INITIAL_WORKING_DIRECTORY = os.getcwd()

# Importing these packages initializes no GPU, and reads nothing that differs between trials.
_FORK_SAFE_PACKAGES = (
    "numpy", "scipy", "sklearn", "pandas", "PIL", "omegaconf", "torch", "torchvision", "lightning",
    "pytorch_lightning", "transformers", "tensorboard", "optuna",
)  # fmt: skip
_IMPORT_PATTERN = re.compile(
    rf"^\s*(?:from|import)\s+(?:[\w.]+\s*,\s*)*((?:{'|'.join(_FORK_SAFE_PACKAGES)})\b(?:\.\w+)?)", re.MULTILINE
)
_INSTALLATION_PREFIXES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")),
    sysconfig.get_path("scripts") + "/",
    f"{site.USER_BASE}/bin/",
)


def get_default_job_name() -> str:
    return Path(getattr(sys.modules["__main__"], "__file__", "study")).stem.strip("_<>") or "study"


def get_script_argv() -> list[str] | None:
    """Return the interpreter arguments that run this script again; None in a notebook, a test runner or a REPL."""
    main_module = sys.modules["__main__"]
    path, spec = getattr(main_module, "__file__", None), getattr(main_module, "__spec__", None)
    if not (path and os.path.isfile(path)) or _is_installed(path) or {"ipykernel", "_pytest"} & sys.modules.keys():
        return None
    if spec and spec.name != "__main__":
        return ["-m", spec.name.removesuffix(".__main__"), *get_original_arguments()]
    return [os.path.abspath(path), *get_original_arguments()]


def get_original_arguments() -> list[str]:
    """Return the script's original arguments. A script that edits ``sys.argv`` does so again in each attempt."""
    arguments = iter(sys.orig_argv[1:])
    for argument in arguments:
        if argument in ("-W", "-X", "-m"):
            value = next(arguments, "")
            if argument == "-m":
                return list(arguments) if _is_main_module(value) else sys.argv[1:]
        elif not argument.startswith("-"):
            return list(arguments) if os.path.basename(argument) == os.path.basename(sys.argv[0]) else sys.argv[1:]
    return sys.argv[1:]


def _is_main_module(module_name: str) -> bool:
    spec = sys.modules["__main__"].__spec__
    return spec is not None and module_name in (spec.name, spec.name.removesuffix(".__main__"))


def get_default_python_cmd() -> str:
    """Return the interpreter's basename, so that an environment that the job activates takes precedence."""
    python3_path = Path(sys.executable).with_name("python3")
    is_same_interpreter = python3_path.exists() and python3_path.samefile(sys.executable)
    return "python3" if is_same_interpreter else os.path.basename(sys.executable)


def get_import_path() -> list[str]:
    """Return the directories from which the user's own modules are imported, including editable installs."""
    entries = [os.path.abspath(entry) for entry in sys.path]
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools' import hook
            for package, path in getattr(module, "MAPPING", {}).items():
                if Path(path).stem == package != "hopt":
                    entries.append(os.path.dirname(path))
    return [entry for entry in dict.fromkeys(entries) if os.path.isdir(entry) and not _is_installed(entry)]


def get_code_roots(main_directory: str, other_directories: Iterable[str]) -> list[str]:
    """Return the project root of ``main_directory``, and ``other_directories`` except hopt's checkout."""
    hopt_checkout = str(BOOT_PATH.parent.parent)
    other_roots = [directory for directory in other_directories if os.path.realpath(directory) != hopt_checkout]
    return [find_project_root(main_directory), *other_roots]


def find_preload_modules(code_roots: list[str], script_path: str | None) -> list[str]:
    """Return the fork-safe modules that the program has imported, or that its source imports inside functions."""
    module_paths = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    module_names = {
        name
        for name, path in module_paths.items()
        if path and name.split(".")[0] in _FORK_SAFE_PACKAGES and name.count(".") < 2
    }
    # hopt imports omegaconf to merge options, which does not imply that the program uses omegaconf.
    module_names = {name for name in module_names if name.split(".")[0] != "omegaconf"}
    source_paths = {
        path
        for path in filter(None, module_paths.values())
        if not _is_installed(path)
        and not is_inside(path, str(BOOT_PATH.parent))
        and any(is_inside(path, root) for root in code_roots)
    }
    for path in filter(None, {script_path, *source_paths}):
        with suppress(OSError):
            module_names.update(
                _IMPORT_PATTERN.findall(Path(path).read_text(errors="replace")) if path.endswith(".py") else ()
            )
    module_names = {name for name in module_names if "._" not in name} | {name.split(".")[0] for name in module_names}
    if "hopt.log" in module_paths:
        module_names.add("tensorboard.summary.writer.event_file_writer")
    if module_names & {"torch", "lightning", "pytorch_lightning"}:
        module_names.add("torch._dynamo")  # optimizers import it on first use, which takes as long as importing torch
    return sorted(module_names)


def is_name_defined(source_path: str, name: str) -> bool:
    """Whether ``source_path`` can define ``name``. The file is only parsed, as importing it could import torch."""
    try:
        tree = ast.parse(Path(source_path).read_bytes(), source_path)
    except SyntaxError as error:
        raise SettingError(f"{source_path} has a syntax error at line {error.lineno}: {error.msg}.") from None
    identifiers = (getattr(node, field, None) for node in ast.walk(tree) for field in ("name", "asname", "id"))
    return any(identifier in (name, "*", "__getattr__") for identifier in identifiers)


def _is_installed(path: str) -> bool:
    return f"{path}/".startswith(_INSTALLATION_PREFIXES) or "-packages/" in f"{path}/"
