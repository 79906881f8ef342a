"""Label files: tables and the field's layout."""
