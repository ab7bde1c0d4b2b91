"""Seeded scripts, each run by bash before and after the rewrite. FUZZ_SCRIPTS=100000 makes it a long run.

The scripts can reach nothing but bash's builtins and the fake `ray`, in a temporary directory.
"""

import os
import random
import shutil
from collections import Counter

import pytest

from rlplacement.webhook.labels import Node
from tests.unit.webhook.forms import GENERATED
from tests.unit.webhook.pods import NODE_LABELS, admitted, bound, pod_running, ray_pod, run, verdict_on
from tests.unit.webhook.ray_flags import labels_of, split_labels

pytestmark = pytest.mark.slow

SCRIPTS = int(os.environ.get("FUZZ_SCRIPTS", "4000"))
ENV = {"ONE": "1", "TWO": "x y", "NONE": "", "PAIR": "p=1", "JSON": '{"j":"1"}', "FLAG": "--labels=f=1"}

STARTS = ["ray start"] * 14 + [
    *("exec ray start", "A=1 ray start", "ray \\\n start", "'ray' \"start\"", "! ray start", "r\\ay start"),
    *(f"${GENERATED}", f"${{{GENERATED}}}", f"$({GENERATED})", f"eval ${GENERATED}", f'eval "${GENERATED}"'),
    *("echo ray start", "ray stop", "eval ray start", ": 'ray start'", "echo"),
]
ARGUMENTS = [
    *("--head", "--block", "--port=$ONE", "--address $ONE", '--node-name "$TWO"', "--resources='{\"a\": 1}'"),
    *("--labels=a=1", "--labels b=2,a=2", "--labels=rack-id=mine", '--labels="c=$ONE"', "'--labels=d=4'"),
    *("--labels=e=$(echo 5)", "--labels=g=`echo 6`", '--labels=\'{"h": "7"}\'', "--labels=i=$(ONE)"),
    *('--labels ""', "--labels=k=${NONE:-8}", "--labels=l=$((1+1))", '--labels "m=$ONE"', "--labels=n={1,2}"),
    *("2>&1", ">out", "\\\n", "--x='; ray start #'", '--y="$(echo ")")"', "--z=a#b", "--w=$'a b'", "<<<word"),
]
RISKY = ['--labels="$NONE"', "--labels=$JSON", "--labels $PAIR", "$FLAG", "$(FLAG)", "--labels", "--", '"$@"']
JOINS = ["; ", "\n", " && ", " || ", " | ", " # it's a comment\n"]
FRAMES = ["@"] * 14 + [
    *("(@)", "{ @; }", "if true; then @; fi", "for i in 1 2; do @; done", "case a in a) @;; esac"),
    *(
        "f() { @; }; f",
        "x=$(@)",
        "x=`@`",
        ": <<EOF\n@\nEOF\n:",
        "x=(@)",
        ": '@'",
        ': "@"',
        "[[ a < b ]] && @",
    ),
]
NOISE = [*"'\"\\`$(){}[]#;|<>=, \n\té", "$(", "${", "$$", "\\\n", "$'", "<<", "((", "--labels=", "\r"]


def script_for(seed):
    rng = random.Random(seed)

    def command():
        arguments = rng.choices(ARGUMENTS, k=rng.randrange(4)) + rng.choices(RISKY, k=rng.random() < 0.1)
        if rng.random() < 0.9:
            # Only a command that has pairs is rewritten.
            arguments.insert(rng.randint(0, len(arguments)), "--labels=z=9")
        return rng.choice(FRAMES).replace("@", " ".join([rng.choice(STARTS), *arguments]))

    script = command()
    for _ in range(rng.choice([0, 0, 1, 2])):
        script += rng.choice(JOINS) + command()
    for _ in range(rng.choice([0, 0, 1, 1, 2, 4])):
        at = rng.randrange(len(script) + 1)
        script = script[:at] + rng.choice(NOISE) + script[at:]
    return script


def observe(pod, home):
    code, calls = run(pod, home, path=home)
    # The override is left out, as it would hide a flag that lacks our labels.
    labelled = [(split_labels(arguments)[1], labels_of("", arguments)) for _, arguments in calls]
    # The two sides of a pipe run in either order.
    return code, labelled, sorted(arguments for _, arguments in calls if old_ray_starts(arguments))


def old_ray_starts(arguments):
    """Before 2.45, Ray takes only JSON in `--labels`."""
    return ["{}", *split_labels(arguments)[0]][-1].startswith("{")


def test_a_rewritten_script_does_the_same_but_for_our_labels(home):
    bash, seen = shutil.which("bash"), Counter()
    for seed in range(SCRIPTS):
        script = script_for(seed)
        # A stray `>` must not overwrite the fake.
        pod = pod_running(bash, "-c", f"cd work; {script}", env=ENV, group_labels={"role": "train"})
        mutated, outcome = admitted(pod), verdict_on(pod).outcome
        assert not verdict_on(mutated).patch, script
        seen[outcome] += 1
        if outcome == "override":
            assert mutated["spec"]["containers"][0]["command"] == pod["spec"]["containers"][0]["command"]
            continue
        results = []
        for each in (pod, bound(mutated)):
            shutil.rmtree(home / "work", ignore_errors=True)
            (home / "work").mkdir()
            results.append(observe(each, home))
        (code, before, on_old_ray), (new_code, after, new_on_old_ray) = results
        assert on_old_ray == new_on_old_ray, script
        assert code == new_code, script
        assert sorted(others for others, _ in before) == sorted(others for others, _ in after), script
        for others, theirs in before:
            if theirs is not None:
                kept = [new for same, new in after if same == others and new is not None]
                assert any(theirs.items() <= new.items() for new in kept), script
                seen["labelled"] += any(NODE_LABELS.keys() <= new.keys() for new in kept)
    # Most of the scripts are damaged on purpose. Enough must be left to compare.
    assert min(seen["flag"], seen["labelled"]) > SCRIPTS // 8, seen


def test_hostile_names_and_labels_stay_text(home):
    rng = random.Random(0)
    pieces = [
        *NOISE,
        "touch ran",
        "$(touch ran)",
        "`touch ran`",
        ";touch ran;",
        "a=b",
        "x" * 70,
        "\x00",
        "\ud800",
    ]
    templates = [
        ray_pod(),
        pod_running("ray", "start"),
        pod_running("ray", "start", "--labels=host-id=mine"),
        pod_running("bash", "-c", "ray start --labels=host-id=mine"),
        pod_running("bash", "-c", f"eval ${GENERATED}"),
        pod_running("bash", "-c", "$RUN", env={"RUN": "ray start"}),
    ]

    def text():
        return "".join(rng.choices(pieces, k=rng.randint(1, 5)))

    for template in templates * 15:
        keys = ("ray.io/group", "ray.io/worker-group-replica-index", "ray.io/replica-host-index")
        template["metadata"]["labels"] |= {key: text() for key in keys} | {"rlplacement.io/steer": "job"}
        pod = admitted(template)
        pod["metadata"]["annotations"] |= {
            "rlplacement.io/slot-id": text(),
            "rlplacement.io/node-rank": text(),
        }
        node = Node(text(), {"topology.kubernetes.io/zone": text(), "rlplacement.io/block": text()})

        code, [(override, arguments)] = run(bound(pod, node), home)
        labels = labels_of(override, arguments)
        assert code == 0
        assert len(labels) == 9
        # Ray checks only the flag, so the override's labels go through the same check.
        assert labels_of("", ["--labels", ",".join(map("=".join, labels.items()))]) == labels
    assert not (home / "ran").exists()
