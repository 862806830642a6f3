"""The kit's tables. The name of any that is added will start with `agent_`.

Text from users and models is stored as JSON, because PostgreSQL refuses a NUL character.
"""

import sqlalchemy as sa

# SQLite can alter a table only if its constraints have names.
metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
    }
)

conversations = sa.Table(
    "conversations",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("owner", sa.String(64), nullable=False),
    sa.Column("title", sa.Text),
    sa.Column("turns", sa.Integer, nullable=False, server_default="0"),
    sa.Column("size", sa.BigInteger, nullable=False, server_default="0"),  # Of its turns.
    # The turn in progress. A request's names its replica too; a run belongs to no replica.
    sa.Column("holder", sa.String(32)),
    sa.Column("replica", sa.String(32), index=True),
    sa.Index("ix_conversations_owner_id", "owner", "id"),
)

# Replies are written whole, as one JSON list in which every tool call has its result.
turns = sa.Table(
    "turns",
    metadata,
    sa.Column(
        "conversation_id", sa.ForeignKey("conversations.id", ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("asked", sa.Text, nullable=False),
    sa.Column("replies", sa.Text),
)

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("owner", sa.String(64), nullable=False),
    sa.Column("conversation_id", sa.ForeignKey("conversations.id", ondelete="CASCADE"), index=True),
    sa.Column("asked", sa.Text, nullable=False),
    sa.Column("request_id", sa.String(128), nullable=False),
    sa.Column("idempotency_key", sa.String(64)),
    sa.Column("status", sa.String(16), nullable=False, index=True),
    sa.Column("attempt", sa.String(32)),  # Only this execution may write events.
    sa.Column("last_event", sa.Integer, nullable=False, server_default="0"),
    sa.Column("caller", sa.Text),  # Null means its owner.
    sa.Column("waits", sa.Integer, nullable=False, server_default="0"),  # Ended workflows.
    sa.Column("place", sa.Integer),  # In the queue, where callers take turns.
    sa.UniqueConstraint("owner", "idempotency_key"),
    sa.Index("ix_runs_owner_id", "owner", "id"),
    sa.Index("ix_runs_owner_status_id", "owner", "status", "id"),
    sa.Index("ix_runs_owner_conversation_id_id", "owner", "conversation_id", "id"),
)

run_events = sa.Table(
    "run_events",
    metadata,
    sa.Column("run_id", sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("name", sa.String(64), nullable=False),
    sa.Column("data", sa.Text, nullable=False),
)

# The journal of a run, or of a chat with an Idempotency-Key.
steps = sa.Table(
    "agent_steps",
    metadata,
    sa.Column("job", sa.String(32), primary_key=True),
    sa.Column("key", sa.String(64), primary_key=True),
    sa.Column("run_id", sa.ForeignKey("runs.id", ondelete="CASCADE")),
    sa.Column("conversation_id", sa.String(32), index=True),  # A chat's, to delete it by.
    sa.Column("record", sa.Text, nullable=False),
    sa.Column("settled", sa.Boolean, nullable=False),  # It has its result.
    sa.Column("effect", sa.Boolean, nullable=False),  # A call of a tool that is not repeatable.
    sa.Column("created", sa.BigInteger, nullable=False),  # Microseconds since 1970.
    sa.Index("ix_agent_steps_run_id_created", "run_id", "created"),
)

approvals = sa.Table(
    "agent_approvals",
    metadata,
    sa.Column("run_id", sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("key", sa.String(64), primary_key=True),
    sa.Column("position", sa.Integer, nullable=False),
    sa.Column("call", sa.Text, nullable=False),
    sa.Column("verdict", sa.String(16)),
    sa.Column("expires", sa.Double, index=True),  # Seconds since 1970, until it has a verdict.
)

replicas = sa.Table(
    "replicas",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("beats", sa.BigInteger, nullable=False),
)

KIT_TABLES = frozenset(metadata.tables)
"""Those above. The service adds its own to the same `metadata`, so foreign keys can name these."""
