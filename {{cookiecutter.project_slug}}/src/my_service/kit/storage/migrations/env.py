"""Alembic runs this file as a script. `config_for` supplies what it needs."""

from alembic import context

context.configure(render_as_batch=True, **context.config.attributes)
with context.begin_transaction():
    context.run_migrations()
