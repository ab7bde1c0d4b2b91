"""Stands in for `ray job submit` inside a Ray job: the command runs in place, with its runtime environment.

A second Ray job would be out of the launcher's sight, so nothing would place it, watch it or start it again.
"""

import json
import os
import shlex
import sys
from pathlib import Path

from ray.dashboard.modules.dashboard_sdk import parse_runtime_env_args
from ray.dashboard.modules.job.cli import submit

# `ray.init` merges this into its job's configuration, and uploads the folders that it names.
_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
# The other fields, such as `pip`, would have to change the interpreter of a driver that is already chosen.
_SUPPORTED = {"env_vars", "working_dir", "py_modules", "excludes", "config"}


def main(arguments: list[str]) -> None:
    options = submit.make_context("ray job submit", arguments).params
    given = parse_runtime_env_args(
        options["runtime_env"], options["runtime_env_json"], options["working_dir"]
    )
    if others := sorted(given.keys() - _SUPPORTED):
        sys.exit(
            f"rlplacement: move {', '.join(others)} from `ray job submit` to the RayJob's runtimeEnvYAML"
        )
    variables = given.pop("env_vars", None) or {}
    os.environ.update(variables)
    modules = [Path(each).resolve() for each in given.get("py_modules", ())]
    given |= {"py_modules": list(map(str, modules))} if modules else {}
    folders = [str(each.parent) for each in modules]
    if "working_dir" in given:
        os.chdir(given["working_dir"])
        given["working_dir"] = str(Path.cwd())
        folders.insert(0, given["working_dir"])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))

    config = json.loads(os.environ.get(_JOB_CONFIG_VARIABLE) or "{}")
    outer = config.get("runtime_env") or {}
    config["runtime_env"] = outer | given | {"env_vars": (outer.get("env_vars") or {}) | variables}
    os.environ[_JOB_CONFIG_VARIABLE] = json.dumps(config)
    os.execvp("bash", ["bash", "-c", shlex.join(options["entrypoint"])])


if __name__ == "__main__":
    main(sys.argv[1:])
