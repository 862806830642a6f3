"""Approvals, and each run's caller and place in the queue"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("runs", sa.Column("caller", sa.Text(), nullable=True))
    op.add_column("runs", sa.Column("waits", sa.Integer(), server_default="0", nullable=False))
    op.add_column("runs", sa.Column("place", sa.Integer(), nullable=True))
    op.create_index("ix_runs_owner_conversation_id_id", "runs", ["owner", "conversation_id", "id"])
    op.create_index("ix_runs_owner_id", "runs", ["owner", "id"])
    op.create_index("ix_runs_owner_status_id", "runs", ["owner", "status", "id"])
    op.create_table(
        "agent_approvals",
        sa.Column("run_id", sa.String(length=32), nullable=False),
        sa.Column("key", sa.String(length=64), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("call", sa.Text(), nullable=False),
        sa.Column("verdict", sa.String(length=16), nullable=True),
        sa.Column("expires", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name=op.f("fk_agent_approvals_run_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("run_id", "key", name=op.f("pk_agent_approvals")),
    )
    op.create_index("ix_agent_approvals_expires", "agent_approvals", ["expires"])
