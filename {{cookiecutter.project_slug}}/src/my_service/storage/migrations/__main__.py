"""Write the migration from the last one to `tables.py`. The argument is its message."""

import sys

from ...kit.storage.migrations import write_migration
from .. import tables  # noqa: F401 (importing it declares the tables)
from . import VERSIONS

if __name__ == "__main__":
    write_migration(VERSIONS, " ".join(sys.argv[1:]))
