"""`conceptshift train`, held up for good in the phase that STUCK_IN names. It makes the file STUCK_FILE when it is."""

import os
import sys
import time
from pathlib import Path
from pkgutil import resolve_name

from trainer.commands.cli import main
from trainer.distributed import watchdog


def stay(*_, **__):
    Path(os.environ["STUCK_FILE"] + os.environ.get("RANK", "0")).touch()
    time.sleep(600)


if __name__ == "__main__":
    watchdog._GRACE_SECONDS = 0
    owner, _, name = os.environ["STUCK_IN"].rpartition(".")
    setattr(resolve_name(owner), name, stay)
    sys.exit(main(["train", *sys.argv[1:]]))
