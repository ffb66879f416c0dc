"""A worker's store, which retries commits while the disk is full so that no result is lost."""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Callable

from hopt.store.event_log import Event
from hopt.store.state import StudyState
from hopt.store.store import Store

logger = logging.getLogger(__name__)

_DISK_FULL_TIMEOUT_S = 3600


class RetryingStore(Store):
    def commit(self, build_event: Callable[[StudyState], Event | None]) -> bool:
        """Commit the event, retrying every second while the disk is full or the quota is exceeded."""
        for retry_index in range(_DISK_FULL_TIMEOUT_S):
            try:
                return super().commit(build_event)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if retry_index == 0:
                    logger.warning("Waiting for space in %s: %s", self.path, error.strerror)
                time.sleep(1)
        return super().commit(build_event)
