"""Reaches a live cluster through the user's own kubectl, which knows every way to log in."""

import json
import subprocess
from dataclasses import dataclass
from typing import Any

from rlplacement.api import names
from rlplacement.cli.messages import BadInput

PLACEMENTS = f"{names.PLURAL}.{names.GROUP}"
PLANS = f"{names.PLAN_PLURAL}.{names.GROUP}"


class KubectlFailed(BadInput):
    pass


@dataclass(frozen=True)
class Kubectl:
    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    def run(self, *arguments: str, stdin: str | None = None, seconds: float = 300) -> str:
        flags = [f"--{name}={value}" for name, value in vars(self).items() if value]
        action = " ".join(["kubectl", *arguments[:2]])
        try:
            done = subprocess.run(
                ["kubectl", *arguments, *flags],
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=seconds,
                check=False,
            )
        except OSError as error:
            raise KubectlFailed(
                f"a live cluster is read with kubectl, which did not start: {error.strerror}"
            ) from None
        except subprocess.TimeoutExpired:
            raise KubectlFailed(f"`{action}` gave no answer in {seconds:.0f} s") from None
        if done.returncode:
            # Only the last line is the error. The earlier ones log kubectl's retries.
            lines = done.stderr.strip().splitlines() or ["no reason was given"]
            raise KubectlFailed(f"`{action}` failed: {lines[-1].removeprefix('error: ')[:500]}")
        return done.stdout

    def json(self, *arguments: str, stdin: str | None = None) -> Any:
        # kubectl takes no output format with `--raw`.
        is_raw = any(each.startswith("--raw") for each in arguments)
        output = self.run(*arguments, *([] if is_raw else ["-o", "json"]), stdin=stdin)
        try:
            return json.loads(output) if output.strip() else None
        except ValueError:
            raise KubectlFailed(f"`kubectl {' '.join(arguments[:2])}` did not print JSON") from None

    def get(self, kind: str, name: str) -> dict[str, Any] | None:
        found: dict[str, Any] | None = self.json("get", kind, name, "--ignore-not-found")
        return found

    def items(self, kind: str, *flags: str) -> list[dict[str, Any]]:
        return list((self.json("get", kind, *flags) or {}).get("items") or ())

    def current_namespace(self) -> str:
        if self.namespace:
            return self.namespace
        try:
            return self.run("config", "view", "--minify", "-o", "jsonpath={..namespace}") or "default"
        except KubectlFailed:
            return "default"
