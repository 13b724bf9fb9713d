"""Alembic runs this file for each of its commands."""

from alembic import context

from paceline_control.store.models import Base

context.configure(connection=context.config.attributes["connection"], target_metadata=Base.metadata)
with context.begin_transaction():
    context.run_migrations()
