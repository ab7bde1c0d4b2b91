"""Makes an unedited framework work under `rlplacement run`: it uses the placement, reports, and stops.

A command such as `bash train.sh` does not say which framework it will start, and a script may replace
PYTHONPATH. So the package installs `rlplacement_adapters.pth`, which Python reads as it starts. Under `run`,
that loads `import_hooks`, which calls a framework's adapter as soon as the framework's module is imported.

`verl`, `slime`, `nemo_rl` and `skyrl` are the adapters. `steps` is the reporting that they share, and
`resuming` refuses a job that could not resume.
"""
