"""usage: python -m e2e.cluster COMMAND

up                   start the cluster, or mend one that is up, and leave it up
down                 stop it and remove its state
run -- CMD...        run CMD against it; if it was not up, start it first and stop it afterwards
demo                 likewise for the demo, which asks less of the machine than the tests do
install [FLAG...]    build the image and install the chart from this checkout; flags go to helm
kubectl ARG...       kubectl against the cluster that is up
helm ARG...          helm against the cluster that is up
"""

import signal
import subprocess
import sys

from e2e.cluster import lifecycle
from e2e.cluster.programs import CommandFailed, MissingPrerequisite
from e2e.install import install_operator


def on_termination(handler):
    for number in (signal.SIGTERM, signal.SIGHUP):
        # nohup ignores the second.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def run(command):
    with subprocess.Popen(command) as child:
        # The command gets the signal, and we stay to clean up after it. Ctrl-C reaches it by itself.
        on_termination(lambda *_: child.terminate())
        signal.signal(signal.SIGINT, lambda *_: None)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def run_on_cluster(command, *, for_tests):
    started = lifecycle.up(for_tests=for_tests)
    try:
        return run(command)
    finally:
        if started:
            lifecycle.down()


def main(arguments):
    # A cluster that is half started is removed on the way out.
    on_termination(lambda number, _: sys.exit(128 + number))
    match arguments:
        case ["up"]:
            if not lifecycle.up():
                lifecycle.mend()
        case ["down"]:
            lifecycle.down()
        case ["run", "--", *command] if command:
            return run_on_cluster(command, for_tests=True)
        case ["demo"]:
            return run_on_cluster([sys.executable, "-m", "e2e.demo"], for_tests=False)
        case ["install" | "kubectl" | "helm", *_] if not lifecycle.is_up():
            sys.exit("The test cluster is not up: run `make cluster-up`.")
        case ["install", *flags]:
            lifecycle.connect()
            install_operator(flags=flags)
        case ["kubectl" | "helm", *_]:
            lifecycle.connect()
            return run(arguments)
        case _:
            print(__doc__, file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (MissingPrerequisite, CommandFailed, TimeoutError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
