"""Files: atomic writes, documents, arrays, tensors, tables and locks."""
