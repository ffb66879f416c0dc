"""An open study directory: its state, and transactions on its event log."""

from __future__ import annotations

import gc
from collections.abc import Callable
from pathlib import Path

from hopt.store import events
from hopt.store.event_log import Event, EventLog
from hopt.store.settings import StudySettings
from hopt.store.state import StudyState
from hopt.store.study_directory import StudyDirectory

MAX_WARNINGS = 50


class Store(StudyDirectory):
    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.state = StudyState(StudySettings.load(self.settings_path))
        self.event_log = EventLog(self.path / "events", self.state.apply_event)
        should_reenable_gc = gc.isenabled()
        gc.disable()  # the fold creates no garbage, and collections would account for a third of its run time
        try:
            self.refresh()
        finally:
            if should_reenable_gc:
                gc.enable()

    @property
    def settings(self) -> StudySettings:
        """The current settings. Events replace the object, so do not cache it across a refresh."""
        return self.state.settings

    def refresh(self) -> StudyState:
        self.event_log.refresh()
        return self.state

    def commit(self, build_event: Callable[[StudyState], Event | None]) -> bool:
        """Append the event that ``build_event`` derives from the latest state. Return False if the event is None."""
        return self.event_log.commit(lambda: build_event(self.state)) is not None

    def append_event(self, event: Event) -> None:
        """Append ``event``, which must be valid in every state."""
        self.commit(lambda state: event)

    def add_warning(self, topic: str, text: str) -> None:
        """Record ``text`` as a warning for ``hopt status``, at most once for each ``topic``."""
        event = events.build_warning_added(topic, text)
        self.commit(lambda state: None if topic in state.warnings or len(state.warnings) >= MAX_WARNINGS else event)
