"""`conceptshift study`, with the tables written into benchmarks/results."""

import sys
from pathlib import Path

from trainer.cli import main

if __name__ == "__main__":
    sys.exit(main(["study", f"--out={Path(__file__).parent / 'results'}", *sys.argv[1:]]))
