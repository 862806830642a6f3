"""This service's own tables and migrations. Conversations and runs are in the kit."""
