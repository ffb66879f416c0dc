"""``launch.pkl``: the launcher's Python values, which attempts receive with their original types.

Each value is pickled separately. For an unpicklable value, such as a lambda, an attempt uses the value that its
own run of the script creates. The dictionary keys in this module are part of the stored format.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from hopt.errors import HoptError, SettingError
from hopt.search.space import Choice, Dimension, Space
from hopt.trial.context import AttemptContext, get_current_context

EXPLICIT_TRIALS_PARAMETER = "trial"  # the only parameter of a study whose trials were passed as namespaces

_recorded_parses: dict[str, tuple[dict[str, bytes | None], list[str], list[str]]] = {}
_parse_counts: Counter[str] = Counter()
_applied_parameter_names: set[str] = set()


class ParseResult(NamedTuple):
    values: dict[str, Any]
    explicit_names: list[str]  # the arguments that were on the command line
    unknown_arguments: list[str]


class PickledCall(NamedTuple):
    """The function and arguments for an attempt that does not run the script. launch.pkl stores a plain tuple."""

    function: Callable[..., Any]
    hparams: Any
    second_argument: str
    cluster_attributes: dict[str, Any]
    checkpoint_callbacks: dict[str, Any]


def try_pickle_value(value: Any, dumps: Callable[[Any], bytes] | None = None) -> bytes | None:
    try:
        return dumps(value) if dumps else pickle.dumps(value, protocol=4)
    except Exception:
        return None


def _try_unpickle_value(data: bytes | None, get_fallback: Callable[[], Any]) -> Any:
    try:
        return pickle.loads(data or b"")
    except (EOFError, AttributeError, ImportError):
        return get_fallback()


def _pickle_values(values: Mapping[str, Any]) -> dict[str, bytes | None]:
    return {name: try_pickle_value(value) for name, value in values.items()}


# Functions that run in the launcher


def serialize_script_values(space: Space, has_explicit_trials: bool, namespace: Any) -> bytes:
    """Return launch.pkl's content. ``namespace`` is the hparams object, or None if hopt's parser recorded it."""
    content: dict[str, Any] = {"parses": _recorded_parses}
    if namespace is not None:
        content["namespace"] = _pickle_values(vars(namespace))
    return _serialize_content(content, space, has_explicit_trials)


def serialize_call(space: Space, has_explicit_trials: bool, call: PickledCall) -> bytes:
    import cloudpickle

    try:
        content = {"parses": {}, "call": cloudpickle.dumps(tuple(call))}
    except Exception as error:
        raise SettingError(
            f"The function and its arguments cannot be pickled: {error}. Create such objects inside the function, "
            "or launch from a script."
        ) from None
    return _serialize_content(content, space, has_explicit_trials, cloudpickle.dumps)


def _serialize_content(
    content: dict[str, Any], space: Space, has_explicit_trials: bool, dumps: Callable[[Any], bytes] | None = None
) -> bytes:
    choices = [dimension for dimension in space.dimensions if isinstance(dimension, Choice)]
    options = {choice.name: [try_pickle_value(option, dumps) for option in choice.options] for choice in choices}
    return pickle.dumps({**content, "spread": has_explicit_trials, "options": options}, protocol=4)


# Functions that run in the launcher and in attempts


def record_or_replay_parse(
    dests: Iterable[str], parse_arguments: Callable[[], ParseResult], should_always_parse: bool
) -> ParseResult:
    """Call ``parse_arguments`` and record its result. In an attempt, return the launcher's result instead.

    ``dests`` identifies the parser. With ``should_always_parse``, an attempt also calls ``parse_arguments``, for
    its side effects.
    """
    parser_signature = " ".join(sorted(dests))
    _parse_counts[parser_signature] += 1
    parse_key, context = f"{_parse_counts[parser_signature]} {parser_signature}", get_current_context()
    # After `retry --current-code` the script's new defaults apply, so the arguments are parsed again.
    recorded_result = (
        _load_content(context)["parses"].get(parse_key) if context and context.spec.code_version == 0 else None
    )
    if not recorded_result:
        result = parse_arguments()
        _recorded_parses[parse_key] = _pickle_values(result.values), result.explicit_names, result.unknown_arguments
        return result
    parse_once = cache(parse_arguments)
    if should_always_parse:
        parse_once()

    def get_parsed_value(name: str) -> Any:
        return parse_once().values[name]

    values = {
        name: _try_unpickle_value(data, partial(get_parsed_value, name)) for name, data in recorded_result[0].items()
    }
    return ParseResult(values, *recorded_result[1:])


# Functions that run in attempts


@cache
def _load_content(context: AttemptContext) -> dict[str, Any]:
    path = context.study_directory.launch_values_path
    return pickle.loads(path.read_bytes()) if path.exists() else {"parses": {}, "options": {}}


def load_pickled_call(context: AttemptContext) -> PickledCall:
    """Return the launcher's call, with the trial's parameters applied to its ``hparams``."""
    call = PickledCall(*pickle.loads(_load_content(context)["call"]))
    apply_trial_params(context, call.hparams, declared_dimensions=None)
    return call


def restore_namespace(context: AttemptContext, hparams: Any) -> None:
    """Set the launcher's values on ``hparams``, a namespace that did not come from hopt's parser."""
    for name, data in _load_content(context)["namespace"].items():
        vars(hparams)[name] = _try_unpickle_value(data, partial(vars(hparams).get, name))


def apply_trial_params(
    context: AttemptContext, hparams: Any, declared_dimensions: Iterable[Dimension] | None, should_reapply: bool = True
) -> None:
    """Set the trial's parameters, ``hpc_exp_number`` and ``test_tube_slurm_cmd_path`` on ``hparams``.

    ``declared_dimensions`` are the dimensions that this run of the script declares; None without a script. Without
    ``should_reapply``, previously applied parameters are skipped, because the script may have changed their values.
    """
    if hparams is None:
        return
    params, declared_options = {}, dict.fromkeys(context.spec.point)
    if declared_dimensions is not None:
        declared_options = {dimension.name: getattr(dimension, "options", None) for dimension in declared_dimensions}
    for dimension in Space.from_json(context.settings.search.space).dimensions:
        name, coordinate = dimension.name, context.spec.point[dimension.name]
        if name not in declared_options or (name in _applied_parameter_names and not should_reapply):
            continue
        _applied_parameter_names.add(name)
        if isinstance(dimension, Choice):
            data = _load_content(context)["options"][name][int(coordinate)]
            params[name] = _try_unpickle_value(
                data, partial(_get_option, name, declared_options[name], int(coordinate))
            )
        else:
            params[name] = dimension.coordinate_to_value(coordinate)
    if _load_content(context).get("spread"):
        params = params.get(EXPLICIT_TRIALS_PARAMETER, params)
    vars(hparams).update(params)
    if hasattr(hparams, "hpc_exp_number"):
        hparams.hpc_exp_number = context.exp_number
        hparams.test_tube_slurm_cmd_path = str(context.study_directory.job_script_path)


def _get_option(name: str, options: Any, option_index: int) -> Any:
    if options is None:
        raise HoptError(
            f"Option {option_index} of {name!r} cannot be unpickled here. Define it in an importable module."
        )
    return list(options)[option_index]
