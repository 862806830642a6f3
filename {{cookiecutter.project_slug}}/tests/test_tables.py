import sqlalchemy as sa
from alembic import command

from my_service.kit.storage import migrations
from my_service.storage import tables  # noqa: F401 (importing it declares the tables)
from my_service.storage.migrations import VERSIONS


def test_every_change_to_the_tables_has_its_migration():
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).begin() as connection:
        migrations.run_all(connection, VERSIONS)
        command.check(migrations.config_for(connection, VERSIONS))
