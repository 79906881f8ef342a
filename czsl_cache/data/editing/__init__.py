"""Writing a copy of a user's table in its own format, in which only the edited cells and the new columns differ."""
