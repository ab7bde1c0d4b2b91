"""Reads all of the command line's input: files, standard input and the output of kubectl."""
