"""Input data: from files, tables and arrays to a ``Task``, and from a ``Task`` to training batches."""
