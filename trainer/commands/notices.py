"""Shows the three packages' notices and warnings as plain lines."""

import logging
import os
import sys

LOGGERS = ("trainer", "data_shards", "concept_kernels")


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks sys.stderr up each time, because the progress bar replaces it to keep lines above itself.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def notice_level() -> int:
    return logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR


def show_notices() -> None:
    for logger in map(logging.getLogger, LOGGERS):
        logger.setLevel(notice_level())
        logger.handlers = [Notices()]
        logger.propagate = False
