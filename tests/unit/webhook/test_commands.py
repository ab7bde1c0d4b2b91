"""Each command is mutated, bound and then run by a real shell."""

import pytest

from rlplacement.api import names
from tests.unit.webhook.forms import GENERATED, Form, forms
from tests.unit.webhook.pods import (
    FLAGS,
    NODE_LABELS,
    admitted,
    annotated,
    bound,
    pod_running,
    ray_pod,
    run,
    verdict_on,
)
from tests.unit.webhook.ray_flags import labels_of, split_labels

FORMS = forms(FLAGS)
ROLE = {"role": "train"}


def only_call(pod, home):
    code, (call,) = run(pod, home)
    assert code == 0
    return call


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gets_our_labels_and_keeps_the_users(name, home):
    form = FORMS[name]
    pod = ray_pod(form)
    override, arguments = only_call(bound(admitted(pod)), home)

    assert verdict_on(pod).outcome == form.outcome
    # Only Ray itself reads the file.
    assert labels_of(override, arguments) == NODE_LABELS | {
        key: value for key, value in form.expected.items() if key != "from-file"
    }
    before = only_call(pod, home)[1]
    assert split_labels(arguments)[1] == split_labels(before)[1]
    if form.outcome == "flag":
        # The flag alone is enough, as under sudo.
        assert labels_of("", arguments) == NODE_LABELS | form.expected
    else:
        assert arguments == before


@pytest.mark.parametrize("name", FORMS)
def test_mutating_twice_changes_nothing(name):
    assert not verdict_on(admitted(ray_pod(FORMS[name]))).patch


@pytest.mark.parametrize("name", FORMS)
def test_ray_starts_when_the_binding_call_was_missed(name, home):
    labels = labels_of(*only_call(admitted(ray_pod(FORMS[name])), home))

    assert labels.pop(names.TOPOLOGY_UNKNOWN) == "true"
    assert labels.items() <= FORMS[name].expected.items()


@pytest.mark.parametrize(
    ("script", "outcome", "theirs"),
    [
        ("ray start --labels=a=1 --head --labels b=2,a=3", "flag", {"a": "3", "b": "2"}),
        ("ray start '--labels=a=1'", "flag", {"a": "1"}),
        ('ray start "--labels=a=$ONE"', "flag", {"a": "1"}),
        ("ray start --labels=a=$(ONE)", "flag", {"a": "1"}),
        ("ray start --labels='a=$(ONE)'", "flag", {"a": "1"}),
        ('ray start --labels="a=$(echo ")" | wc -l)"', "flag", {"a": "1"}),
        ("ray start --labels='\"a = 1\"'", "flag", {"a": "1"}),
        ("ray start --labels=''", "override", {}),
        ("ray start --labels='{}'", "override", {}),
        ("ray start --labels=a= # --labels=b=2", "flag", {"a": ""}),
        ("ray start>/dev/null", "override", {}),
        ('ray start --address "$ONE" --port=${PORT:-1}', "override", {}),
        ("set -u; if false; then ray start --head; else X=1 ~/ray start; fi", "override", {}),
        ("if false; then ray start --head; else X=1 env Y=2 ./ray start; fi", "override", {}),
        ("(ray start &) | cat", "override", {}),
        ("(X=1 env Y=2 ./ray start --labels=a=1>/dev/null &) | cat", "flag", {"a": "1"}),
        ('ray start --address "$ONE" --labels=a=1 --port=${PORT:-1}', "flag", {"a": "1"}),
        ("if false; then ray start --labels=a=1; else ray start; fi", "flag", {}),
        ("ray start --labels=a=1 --labels=", "override", {}),
        ("ray start --labels=a=1 --labels='{}'", "override", {}),
        (f'eval "${GENERATED}"', "override", ROLE),
        (f'bash -c "${{{GENERATED}}}"', "override", ROLE),
        (f"$({GENERATED}) --labels a=1", "flag", ROLE | {"a": "1"}),
        (f"eval ${GENERATED} --labels=role=mine", "flag", {"role": "mine"}),
        (f"if false; then ${GENERATED} --labels=a=1; else ${GENERATED}; fi", "flag", ROLE),
        (f"if true; then ${GENERATED} --labels=a=1; else ${GENERATED}; fi", "flag", ROLE | {"a": "1"}),
        ('ray start --labels="$NONE"', "override", {}),
        ("MORE=--labels=rack-id=mine; ray start $MORE", "override", {"rack-id": "mine"}),
        ('ray start --labels=\'{"a": "not a label"}\'', "override", {"a": "not a label"}),
        ("bash -c 'ray start --labels=a=1'", "override", {"a": "1"}),
        ("bash <<EOF\nray start\nEOF", "override", {}),
        ('words=(ray start --head); "${words[@]}"', "override", {}),
        ('up() { ray start "$@"; }; up --labels=host-id=mine', "override", {"host-id": "mine"}),
        ("false && ray start; timeout 60 ray start", "override", {}),
        (f'eval "${GENERATED} --labels=zone-id=$ONE"', "override", {"zone-id": "1"}),
    ],
)
def test_scripts(script, outcome, theirs, home):
    pod = pod_running("bash", "-c", script, env={"ONE": "1"}, group_labels=ROLE)
    mutated = admitted(pod)

    assert verdict_on(pod).outcome == outcome
    assert labels_of(*only_call(bound(mutated), home)) == NODE_LABELS | theirs
    assert not verdict_on(mutated).patch
    if outcome == "override":
        assert mutated["spec"]["containers"][0]["command"] == ["bash", "-c", script]


@pytest.mark.parametrize(
    ("command", "args", "outcome", "theirs"),
    [
        (["ray"], ["start"], "override", {}),
        (["ray", "start", "--labels"], ["a=1"], "flag", {"a": "1"}),
        (["ray", "start", "--labels=a=1", "--labels=b=$(ONE)"], [], "flag", {"a": "1", "b": "1"}),
        ([], ["env", "A=1", "ray", "start", '--labels={"a": "1"}'], "override", {"a": "1"}),
        ([], ["env", "A=1", "ray", "start", "--labels", "a=1", "--head"], "flag", {"a": "1"}),
        (["ray", "start", "$(MORE)"], [], "override", {"a": "2"}),
        (["ray", "--logging-level=info", "start"], [], "override", {}),
        (["sh", "-c", 'ray start "$@"'], ["sh", "--labels=a=1"], "override", {"a": "1"}),
    ],
)
def test_exec_forms(command, args, outcome, theirs, home):
    pod = pod_running(*command, args=args, env={"ONE": "1", "MORE": "--labels=a=2"})

    assert verdict_on(pod).outcome == outcome
    assert labels_of(*only_call(bound(admitted(pod)), home)) == NODE_LABELS | theirs
    assert ("command" in admitted(pod)["spec"]["containers"][0]) == bool(command)


@pytest.mark.parametrize(
    ("wrapper", "outcome"),
    [
        ("uv run", "flag"),
        ("/usr/bin/tini --", "flag"),
        ("sudo", "flag"),
        ("sudo -H -u ray", "flag"),
        ("sudo -Eu ray --preserve-env=PATH env A=1", "flag"),
        ("sudo -i", "override"),
        ("./run", "override"),
        ("ssh a", "override"),
    ],
)
def test_only_known_wrappers_are_trusted_to_pass_arguments_on(wrapper, outcome):
    assert verdict_on(pod_running(*wrapper.split(), "ray", "start", "--labels=a=1")).outcome == outcome
    assert verdict_on(pod_running("sh", "-c", f"{wrapper} ray start --labels=a=1")).outcome == outcome


@pytest.mark.parametrize(
    ("script", "warns"),
    [
        ("sudo ./start.sh", True),
        ("sudo -u ray bash -c 'ray start'", True),
        ("su - ray -c 'ray start'", True),
        ("su ray -l -c 'ray start'", True),
        ("env -i ./start.sh", True),
        ("sudo -E ./start.sh", False),
        ("su ray -c 'ray start'", False),
        ("sudo -u ray ray start", True),
        ("sudo apt-get update; sudo -u ray ray start --labels=a=1", False),
    ],
)
def test_a_command_that_may_lose_the_override_gets_a_warning(script, warns):
    warnings = verdict_on(pod_running("sh", "-c", script)).warnings
    assert ["drop RAY_OVERRIDE_LABELS" in each for each in warnings] == [True] * warns


def test_a_shell_under_sudo_is_not_given_a_variable_that_it_will_not_see():
    verdict = verdict_on(pod_running("sudo", "bash", "-c", "ray start --labels=a=1"))
    assert (verdict.outcome, len(verdict.warnings)) == ("override", 1)


def test_ray_starts_if_the_script_has_unset_our_variable(home):
    script = "set -u; unset RLPLACEMENT_RAY_LABELS; ray start --labels=a=1"
    labels = labels_of(*only_call(bound(admitted(pod_running("bash", "-c", script))), home))
    assert labels.items() >= (NODE_LABELS | {"a": "1"}).items()


@pytest.mark.parametrize("theirs", ["", "{}", " { } ", '\n{"a": "$(ONE)"}'])
def test_a_users_override_is_added_to(theirs, home):
    pod = pod_running("sh", "-c", "$RAY", env={"RAY": "ray start", "ONE": "1", "RAY_OVERRIDE_LABELS": theirs})
    expected = NODE_LABELS | ({"a": "1"} if "a" in theirs else {})
    assert labels_of(*only_call(bound(admitted(pod)), home)) == expected


@pytest.mark.parametrize(
    "theirs",
    [
        {"valueFrom": {"configMapKeyRef": {"name": "labels", "key": "json"}}},
        {"value": "$(A)"},
        {"value": "{$(A)}"},
    ],
)
def test_an_override_that_cannot_be_seen_is_left_alone(theirs):
    plain, flagged = pod_running("./start.sh"), pod_running("ray", "start", "--labels=a=1")
    for pod in (plain, flagged):
        pod["spec"]["containers"][0]["env"].append(variable := {"name": "RAY_OVERRIDE_LABELS", **theirs})
    verdict = verdict_on(plain)

    assert (verdict.outcome, verdict.patch) == ("unlabelled", [])
    assert "RAY_OVERRIDE_LABELS" in verdict.warnings[0]
    assert verdict_on(flagged).outcome == "flag"
    assert admitted(flagged)["spec"]["containers"][0]["env"][-1] == variable


def test_a_script_never_runs_the_annotation(home):
    hostile = 'a=b"; touch ran; `touch ran` $(touch ran) "'
    pod = annotated(
        admitted(pod_running("bash", "-c", "ray start --labels=c=d")), {names.RAY_LABELS_ANNOTATION: hostile}
    )

    assert split_labels(only_call(pod, home)[1])[0] == [f"{hostile},c=d"]
    assert not (home / "ran").exists()


@pytest.mark.parametrize("piece", ["$(", '"$(', "${", "(", "'", "\\\n", "a[", "a-id "])
def test_a_huge_command_is_answered(piece):
    assert verdict_on(pod_running("sh", "-c", piece * 50_001)).outcome == "override"


@pytest.mark.parametrize(
    "first", ["./start.sh", "bash start.sh", ". ./start.sh", "cd . && exec env ./start.sh"]
)
def test_a_script_that_starts_ray_before_kuberays_command_does_is_labelled_too(first, home):
    (home / "start.sh").write_text("#!/bin/sh\nray start --block --labels=a=1\nexit\n")
    (home / "start.sh").chmod(0o755)
    mutated = admitted(ray_pod(Form({}, command=[f"{first}; exit; true"])))
    assert labels_of(*only_call(bound(mutated), home)) == NODE_LABELS | {"a": "1"}
    assert not verdict_on(mutated).patch


def test_after_a_script_that_starts_no_ray_the_groups_labels_still_win(home):
    mine = {"rack-id": "mine"}
    pod = ray_pod(Form({}, command=["sh -c true"], group_labels=mine))
    assert labels_of(*only_call(bound(admitted(pod)), home)) == NODE_LABELS | mine


def test_a_script_that_runs_first_under_sudo_gets_the_warning():
    (warning,) = verdict_on(ray_pod(Form({}, command=["sudo ./start.sh"]))).warnings
    assert "drop RAY_OVERRIDE_LABELS" in warning


def test_a_script_file_can_run_kuberays_variable(home):
    (home / "start.sh").write_text(f"${GENERATED}\n")
    pod = ray_pod(Form({}, command=["bash start.sh; exit; true"], group_labels=ROLE))
    assert labels_of(*only_call(bound(admitted(pod)), home)) == NODE_LABELS | ROLE


@pytest.mark.parametrize("name", ["default", "group-labels", "prefix"])
def test_kuberays_command_and_its_variable_stay_as_they_are(name):
    """KubeRay's own webhook compares the two for a worker group with `labelRefs`."""
    pod = ray_pod(FORMS[name])
    (before,), (after,) = pod["spec"]["containers"], admitted(pod)["spec"]["containers"]
    assert after["args"] == before["args"]
    assert all(variable in after["env"] for variable in before["env"])
