"""The reading of shell scripts. Where a script can be known, the reference is bash itself."""

import subprocess

import pytest

from rlplacement.api.errors import InvalidSpec
from rlplacement.importer import unknown
from rlplacement.importer.shell.commands import Script

ARGUMENTS = ("one", "two words")
ENVIRONMENT = {"GIVEN": "4", "PWD": "/"}


def shown(text, files=None):
    """The arguments of each `show` in the script."""
    found = {path: (path, content) for path, content in (files or {}).items()}
    trace = Script("/job/run.sh", text, ARGUMENTS, ENVIRONMENT, found.get).trace()
    return [list(each.words[1:]) for each in trace.commands if each.words[0] == "show"]


KNOWN = r"""
a=1 b="x y"; show $a $b "$b" '$b' \$b ${a}0 "a"'b'c "" x=""
show ${GIVEN:-8} ${UNSET:-8} ${UNSET-"a b"c} ${UNSET:-${GIVEN:-2}} ${GIVEN:+on} ${UNSET:+on} "${UNSET:-}"
e=; show "${e-a}" "${e:-b}"; : "${n:=3}"; show $n
show ${UNSET:-["a"]} ${UNSET:-$(((GIVEN + 1) * 2))} "${UNSET:-"in quotes"}"
n=3; show $((n * GIVEN / 5)) $(( $n ** 2 % 5 )) $((-7 / 2)) $((n > 2 ? 8 : 4)) $((n == 3 && GIVEN < 2))
show "$@" $# $1x; shift; show $* "$*"; set -- c d; show ${2} "${@:2}"
A=(a "b c"); A+=(d); E=(); show "${A[@]}" ${A[@]} "${E[@]}" ${#A[@]} ${A[1]} "${A[*]}" ${A[-1]} $A
A=(a "b c"); E=(); show ${A[@]+"${A[@]}"} ${E[@]+"${E[@]}"} "${A[@]:1}"
A=(↵  --tp 4  # it's a comment↵  # --pp 2↵  --name a#b↵); show "${A[@]}"
s="a=1"; s+=" b=2"; s="$s \↵ c=3"; show $s
p=/m/Qwen-7B.tar.gz; show ${p##*/} ${p%.*} ${p%%.*} ${p#*/} ${p/7/8} ${p//./_} ${p,,} ${p:3:4} ${#p}
name=GIVEN; show ${!name}
show a \↵  b\↵c `# why` \↵  d 2>&1 e | cat
show a \↵  # b \↵show c
show a \↵↵show b
show a \
if [ "$GIVEN" -gt 2 ]; then t=1; elif true; then t=2; else t=3; fi; show $t
if [ -n "$UNSET" ]; then t=1; elif [ "$GIVEN" = 4 -a 1 != 2 ]; then t=2; else t=3; fi; show $t
if [[ -z $UNSET && ($GIVEN == 5 || $2 == two*) ]]; then show yes; else show no; fi
[[ $2 == "two*" ]] && show pattern || show text; ! test $GIVEN -eq 4 || show four
if (( GIVEN >= 4 )); then show big; fi; (( n = GIVEN * 2 )); show $n
case "$1" in a|b) t=1 ;; o*) t=2 ;; *) t=3 ;; esac; case ${UNSET:-} in "") u=4 ;; *) u=5 ;; esac; show $t $u
for t in 1 2 3 4; do [ $t = 2 ] && continue; [ $t = 4 ] && break; show $t; done
set -- --tp 4 --x; while [[ $# -gt 0 ]]; do case $1 in --tp) t=$2; shift 2 ;; *) shift ;; esac; done; show $t
t=1; f() { local t=$1; u=$t; [ $t = 5 ] && return; u=0; }; f 5; show $t $u $1
t=1; (t=2); t=3 true; show $t; unset t; show ${t:-gone}
export a=1 "b=2"; declare -a c=(3); readonly d=4; show $a $b $c $d
f() { echo "tp=$1"; }; show $(f 2) "$(basename /a/b.sh .sh)" `dirname /a/b` $(cd /usr/bin/.. && pwd)
c="show a 'b c'"; eval "$c"; C=(show x); "${C[@]}" y
x=$(cat <<EOF↵  a=$GIVEN "b"↵EOF↵); y=$(cat <<'EOF'↵$GIVEN↵EOF↵); show "$x" "$y"
a=1; export b=2; c=3 bash -c 'show ${a:-none} $b $c'
show first; exit 0; show second
show é "ü $GIVEN" $(echo ö) x
"""


@pytest.mark.parametrize("line", KNOWN.strip().splitlines())
def test_a_script_gives_the_arguments_that_bash_gives(line):
    text = line.replace("↵", "\n") + "\n"
    show = r"""show() { printf '%s\0' "$@"; printf '\1'; }; export -f show"""
    command = ["bash", "-c", f"{show}\n{text}", "/job/run.sh", *ARGUMENTS]
    ran = subprocess.run(command, env=ENVIRONMENT, cwd="/", capture_output=True, text=True, check=False)
    expected = [call.split("\0")[:-1] for call in ran.stdout.split("\1")[:-1]]
    assert expected
    assert shown(text) == expected
    assert shown(text.replace("\n", "\r\n")) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("t=$UNSET", "$UNSET, which is not set"),
        ("t=$((UNSET * 2))", "$UNSET, which is not set"),
        ("t=${UNSET:?}", "$UNSET, which is not set"),
        ("t=$(nproc); t=${t:-8}", "`nproc` on line 1"),
        ("t=$(nvidia-smi -L | wc -l)", "`nvidia-smi -L | wc -l`"),
        ("t=1; if [ -d /data ]; then t=2; fi", "`[ -d /data ]` on line 1"),
        ("t=1; grep -q a b && t=2", "`grep -q a b`"),
        ("case $(hostname) in a*) t=1 ;; *) t=2 ;; esac", "hostname"),
        ('t=1; if [ "$UNSET" -gt 1 ]; then t=2; fi', "UNSET"),
        ("t=1; for f in *.txt; do t=$((t + 1)); done", "the loop"),
        ("t=1; for ((i = 0; i < 3; i++)); do t=$u; u=2; done", "the loop"),
        ("t=1; while true; do probe && break; t=2; done", "line 1"),
        ("t=1; f() { probe && return; t=2; }; f", "`probe`"),
        ("t=1; read -r t", "`read`"),
        ("t=1; ((t++))", "arithmetic"),
        ("t=(1); t[0]=2", "by index"),
        ("declare -A m=([a]=1); t=${m[a]}", "by index"),
        ('[ -z "$SIZE" ] && exit 1; if [ "$SIZE" = big ]; then t=8; else t=2; fi', "$SIZE, which is not set"),
        ("A=(a); probe && A+=(b); t=${#A[@]}", "`probe`"),
    ],
)
def test_what_only_running_would_tell_is_unknown_and_says_why(text, cause):
    [[value]] = shown(f'{text}\nshow "$t"')
    assert cause in unknown.cause(value)


@pytest.mark.parametrize(
    "text",
    [
        "t=2; if probe; then other=1; fi",
        "if probe; then t=2; else t=2; fi",
        "t=2; if [ ! -f /data ]; then t=3; exit 1; fi",
        "t=2; until probe; do sleep 1; done",
        "t=2; while true; do sleep 1; done",
        "t=2; for host in $(cat hosts); do ssh $host & done",
    ],
)
def test_an_unknown_condition_leaves_alone_what_it_can_not_change(text):
    assert shown(f"{text}\nshow $t") == [["2"]]


def test_an_optional_argument_does_not_hide_those_beside_it():
    [[first, optional, last]] = shown('A=(a=1); probe && A+=(b=2); A+=(c=3); show "${A[@]}"')
    assert (first, last) == ("a=1", "c=3")
    assert unknown.without_marks(optional, "?") == "b=2?"


def test_sourced_and_started_scripts_are_followed():
    files = {
        "/job/models/a.sh": "T=${T:-2}; DIR=$(dirname $BASH_SOURCE)",
        "/job/b.sh": "show $1 ${T:-none} $N",
    }
    text = 'HERE=$(cd "$(dirname "$0")" && pwd); . $HERE/models/a.sh; show $T $DIR; N=3 bash $HERE/b.sh $T'
    assert shown(text, files) == [["2", "/job/models"], ["2", "none", "3"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f() { f; }; f", "calls itself"),
        ("x=ab; while true; do x=$x$x; done", "more than 262,144 characters"),
        ("f() { " + ":; " * 200 + "}; " + "f; " * 200, "more than 20,000 steps"),
        ("show a\nif true; then show b", "line [12]: can't be read as bash"),
        ('show "a', "line 1: can't be read as bash"),
    ],
)
def test_a_broken_or_endless_script_is_refused(text, message):
    with pytest.raises(InvalidSpec, match=message):
        shown(text)
