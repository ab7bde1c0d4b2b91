"""The exact search, for small problems: an integer program, solved term by term. Start at `stages`."""
