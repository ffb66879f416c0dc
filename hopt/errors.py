"""hopt's exceptions. Each message names the cause and the fix; control flow depends on the class, never on the text."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class HoptError(Exception):
    """An error that the user can fix. The message describes the fix."""


class SettingError(HoptError, ValueError):
    """An invalid setting, search space or study file."""


class UnknownSettingError(SettingError, AttributeError):
    """An assignment to a setting that does not exist."""


class PeerRankLostError(HoptError):
    """Another rank of the attempt has exited, so this rank's failure is only a consequence."""


class SchedulerError(HoptError):
    """A request to the scheduler failed."""


class CommandNotFoundError(SchedulerError):
    """One of the scheduler's commands cannot be executed on this machine."""


class CommandKilledError(SchedulerError):
    """A signal terminated one of the scheduler's commands."""


class TransientSchedulerError(SchedulerError):
    """The scheduler did not respond. The request may succeed later, or may have succeeded already."""


class SubmitLimitError(SchedulerError):
    """The user has reached the site's limit on submitted jobs."""


class InvalidJobArrayError(SchedulerError):
    """The job array is larger than the site allows, or arrays are disabled."""


class UnknownJobError(SchedulerError):
    """The scheduler has no record of the job id."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn the ``ImportError`` of an optional library into a ``HoptError`` that names the ``extra`` to install."""
    try:
        yield
    except ImportError as error:
        raise HoptError(
            f"This feature requires {error.name or error}. In hopt's source directory, run: pip install '.[{extra}]'"
        ) from None
