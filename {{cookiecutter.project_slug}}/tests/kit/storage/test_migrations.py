"""The service's own migrations and the kit's grow side by side."""

import shutil
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from my_service.kit.storage import migrations
from my_service.kit.storage.connecting import create_engine
from my_service.kit.storage.tables import metadata

from .api import connected

STEP = """
import sqlalchemy as sa
from alembic import op
revision, down_revision = {!r}, {!r}
def upgrade():
    op.create_table({!r}, sa.Column("id", sa.Integer, primary_key=True))
"""


def test_an_update_of_the_kit_never_collides_with_the_services_own(
    database_url, tmp_path, monkeypatch
):
    kit = shutil.copytree(Path(migrations.__file__).parent, tmp_path / "kit")
    monkeypatch.setattr(migrations, "_HERE", kit)
    *_, latest = sorted(path.name[:4] for path in kit.glob("versions/*.py"))
    (own := tmp_path / "own").mkdir()
    for folder, *step in [
        (own, "a", "0001", "mine_first"),
        (kit / "versions", "9998", latest, "agent_later"),
        (own, "b", "a", "mine_second"),
        (kit / "versions", "9999", "9998", "agent_last"),
    ]:
        (folder / f"{step[0]}.py").write_text(STEP.format(*step))
        migrations.upgrade(create_engine(database_url, 10, 10), own)
        with connected(database_url) as connection:
            assert sa.inspect(connection).has_table(step[2])

    migrations.write_migration(own, "third")
    [written] = own.glob("*third.py")
    assert "down_revision = 'b'" in written.read_text()
    assert "run_events" not in written.read_text()


def test_a_migration_that_is_written_on_sqlite_runs_on_either_database(database_url, tmp_path):
    table = sa.Table(
        "portable",
        metadata,
        sa.Column("conversation", sa.ForeignKey("conversations.id"), primary_key=True),
        sa.Column("paid", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("at", sa.DateTime, server_default=sa.func.now()),
        sa.Column("details", sa.JSON().with_variant(JSONB(), "postgresql")),
    )
    try:
        migrations.write_migration(tmp_path, "portable")
    finally:
        metadata.remove(table)
    migrations.upgrade(create_engine(database_url, 10, 10), tmp_path)
    with connected(database_url) as connection:
        assert len(sa.inspect(connection).get_columns("portable")) == 4
