"""Works out which commands a bash script would start, and with which arguments, without running anything.

syntax       tree-sitter's parse of a script
state        the variables at one point of a script, and the merging of two branches
words        quotes, variables and the splitting of words
conditions   `test` and arithmetic
statements   lists, branches, loops and functions
slurm        the variables that `sbatch` sets
commands     the builtins that are followed, and the record of every other command

What only a program, a file or the cluster could tell is marked as unknown (see `importer.unknown`). Where a
condition is unknown, both branches are followed, and what they disagree on becomes unknown too.
"""
