import argparse
import itertools
from random import Random

from e2e import install
from e2e.chaos.faults import CATALOGUE
from e2e.chaos.run import run

parser = argparse.ArgumentParser(prog="python -m e2e.chaos", description="A seeded run of faults.")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", type=int, default=len(CATALOGUE))
arguments = parser.parse_args()

random = Random(arguments.seed)
shuffled = itertools.cycle(random.sample(CATALOGUE, len(CATALOGUE)))
install.install_operator()
run(itertools.islice(shuffled, arguments.faults), random)
print(f"Every check held after each of {arguments.faults} faults, with seed {arguments.seed}.")
