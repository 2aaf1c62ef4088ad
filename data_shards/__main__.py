"""`python -m data_shards pack` and `inspect`."""

import sys

from data_shards.commands import main

if __name__ == "__main__":
    sys.exit(main())
