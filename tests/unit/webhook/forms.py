"""The ways in which a pod template can start Ray. The unit, Ray and Kubernetes tests all run these."""

from dataclasses import dataclass, field

GENERATED = "KUBERAY_GEN_RAY_START_CMD"
BASH = ["/bin/bash", "-c", "--"]
OVERWRITE = {"ray.io/overwrite-container-cmd": "true"}


@dataclass(frozen=True)
class Form:
    # The user's labels that the Ray node must have, beside ours.
    expected: dict
    outcome: str = "override"
    command: list = field(default_factory=list)
    args: list = field(default_factory=list)
    env: dict = field(default_factory=dict)
    annotations: dict = field(default_factory=dict)
    group_labels: dict = field(default_factory=dict)


def forms(flags):
    """By name. `flags` are what a hand-written `ray start` needs in order to join its cluster."""
    line, role = " ".join(flags), {"role": "train"}
    start, generated = f"ray start {line}", {"annotations": OVERWRITE, "command": BASH, "group_labels": role}
    write_file = "echo 'from-file: kept' > ./labels.yaml"
    return {
        "default": Form({}),
        "group-labels": Form(role | {"rack-id": "mine"}, group_labels=role | {"rack-id": "mine"}),
        "prefix": Form(role, command=["echo 'before ray'"], group_labels=role),
        "login-shell": Form(
            role, "flag", command=["/bin/bash", "-cl", "--"], args=[f"{start} --labels=role=train"]
        ),
        "several-lines": Form(
            role | {"team": "rl"},
            "flag",
            command=["/bin/bash", "-euo", "pipefail", "-c"],
            args=[
                "# don't ray start twice\n"
                'TEAM=rl\necho "about to ray start"\n'
                f'exec ray start \\\n  --labels "role=train,team=$TEAM" \\\n  {line} 2>&1\n'
            ],
        ),
        "json": Form(role, command=["sh", "-c", f"""{start} --labels='{{"role": "train"}}'"""]),
        "exec": Form(
            role,
            "flag",
            command=["ray", "start"],
            args=["--labels", "role=train", *flags],
            annotations=OVERWRITE,
        ),
        "generated": Form(role, args=[f"echo starting; ${GENERATED}"], **generated),
        "generated-and-second": Form(
            role | {"rack-id": "r9"},
            "flag",
            args=[f'${GENERATED} --labels="rack-id=${{RACK}}"'],
            env={"RACK": "r9"},
            **generated,
        ),
        "script": Form(
            role | {"rack-id": "mine", "env": "kept"},
            annotations=OVERWRITE,
            command=["/bin/bash", "-c", 'cd "$(mktemp -d)" && echo "$SCRIPT" > run && exec bash run'],
            env={
                "SCRIPT": f"{start} --labels=role=train,rack-id=mine",
                "RAY_OVERRIDE_LABELS": '{"env": "kept"}',
            },
        ),
        "labels-file": Form(
            {"from-file": "kept", "zone-id": "mine"},
            command=[*BASH, f'cd "$(mktemp -d)"; {write_file}; {start} --labels-file=labels.yaml'],
            env={"RAY_OVERRIDE_LABELS": '{"zone-id": "mine"}'},
        ),
    }
