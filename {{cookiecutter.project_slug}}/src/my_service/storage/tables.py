"""This service's own tables. After a change, run `make migration MESSAGE="..."`.

Declare each as `sa.Table("orders", metadata, ...)`. A route reaches the database through the
`Store` dependency in `kit.storage`: `await store.database.run(fn)` calls `fn(connection)`.
"""

from ..kit.storage import tables

metadata = tables.metadata
