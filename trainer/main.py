"""Entry point for `accelerate launch trainer/main.py [--config FILE] [--key.sub VALUE ...]`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:
        # Run as a script, Python searches this folder, whose module names could shadow other libraries.
        here = Path(__file__).resolve().parent
        sys.path[:] = [str(here.parent), str(here.parent / "kernels"), *(p for p in sys.path if Path(p) != here)]

    from trainer.commands.cli import main

    sys.exit(main(sys.argv[1:] if sys.argv[1:2] == ["predict"] else ["train", *sys.argv[1:]]))
