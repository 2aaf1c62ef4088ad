"""`conceptshift train`, with a first rank whose writes take longer than `distributed.timeout`."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil

from trainer import pipeline
from trainer.commands.cli import main
from trainer.engine.checkpoints import Checkpoints

TIMEOUT = 3


def slowly(function):
    def slow(*arguments, **named):
        time.sleep(TIMEOUT + 0.5)
        return function(*arguments, **named)

    return slow


def save_the_first_slowly(self, checkpoint, save=Checkpoints.save):
    if checkpoint.step == 2:
        if stop_file := os.environ.get("CONCEPTSHIFT_STOP_FILE"):
            Path(stop_file).touch()
            for rank in psutil.Process().parent().children():  # a signal must not break the others' wait
                rank.send_signal(signal.SIGUSR1)
            Checkpoints.wait = slowly(Checkpoints.wait)
        save = slowly(save)
    save(self, checkpoint)


if __name__ == "__main__":
    if os.environ["RANK"] == "0":
        Checkpoints.save = save_the_first_slowly
        write_results = pipeline.write_results
        pipeline.write_results = lambda *arguments: slowly(lambda metrics: metrics)(write_results(*arguments))
    sys.exit(main(["train", *sys.argv[1:], f"--distributed.timeout={TIMEOUT}", "--checkpoint_every=2"]))
