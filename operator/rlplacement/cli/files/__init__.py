"""The one reader of all that users give us: files, standard input and the output of kubectl."""
