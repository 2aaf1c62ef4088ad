"""A TensorBoard writer whose files stay whole, and whose failure costs the curves and not the run."""

import contextlib
import io
import logging
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from trainer.plumbing.files import remove

_log = logging.getLogger(__name__)


class _EventFile:
    """In place of TensorBoard's own, whose thread dies with a traceback on a full disk and leaves half a record."""

    def __init__(self, folder: Path) -> None:
        self.logdir = folder
        self._file = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._lock, self._size, self._failed = threading.Lock(), 0, False

    def get_logdir(self) -> str:
        return str(self.logdir)

    def add_event(self, event: Event) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        with self._lock:
            if self._failed:
                return
            try:
                if not self._size:
                    self._file.parent.mkdir(parents=True, exist_ok=True)
                with self._file.open("ab") as stream:
                    stream.write(record.getvalue())
                self._size += record.tell()
            except OSError as error:
                self._failed = True
                _log.warning("%s could not be written (%s), so TensorBoard's curves end here.", self._file, error)
                with contextlib.suppress(OSError):
                    os.truncate(self._file, self._size)

    def flush(self) -> None:
        """Nothing is held back, or kept open."""

    close = flush


class _FileWriter(FileWriter):
    def __init__(self, events: Any) -> None:
        self.event_writer = events


class WholeSummaryWriter(SummaryWriter):
    def __init__(self, folder: Path, first_step: int) -> None:
        self._events = _EventFile(folder)
        self._writer = _FileWriter(self._events)
        super().__init__(str(folder))
        self._writer.add_event(Event(file_version="brain.Event:2"))
        # Hides what an earlier, interrupted run logged after the checkpoint that this one resumes from.
        self._writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), first_step)

    def _get_file_writer(self) -> FileWriter:
        return self._writer

    def add_embedding(self, *arguments: Any, **options: Any) -> None:
        """The projector's files are written aside, then moved into place with their index last."""
        folder = self._events.logdir
        aside = self._events.logdir = folder / ".partial-projector"
        try:
            remove(aside)
            super().add_embedding(*arguments, **options)
            for file in sorted(filter(Path.is_file, aside.rglob("*")), key=lambda file: file.parent == aside):
                place = folder / file.relative_to(aside)
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
        finally:
            self._events.logdir = folder
            remove(aside)
