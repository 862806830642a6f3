"""Write the migration from the last one to `tables.py`. The argument is its message."""

import sys

import sqlalchemy as sa
from alembic import command

from . import config_for

if __name__ == "__main__":
    with sa.create_engine("sqlite://").begin() as connection:
        command.upgrade(config_for(connection), "head")
        command.revision(config_for(connection), " ".join(sys.argv[1:]), autogenerate=True)
