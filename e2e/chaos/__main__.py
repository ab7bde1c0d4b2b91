import argparse
import itertools
from random import Random

from e2e import install
from e2e.chaos import elastic, faults
from e2e.chaos.run import run
from e2e.cluster import lifecycle

CATALOGUE = [*faults.CATALOGUE, *elastic.CATALOGUE]

parser = argparse.ArgumentParser(prog="python -m e2e.chaos", description="A seeded run of faults.")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", type=int, default=len(CATALOGUE))
parser.add_argument(
    "--only", nargs="+", metavar="FAULT", help="the names of functions in faults.py or elastic.py"
)
parser.add_argument("--skip", type=int, default=0, help="go on after this many, which an earlier run passed")
arguments = parser.parse_args()

random = Random(arguments.seed)
chosen = [fault for fault in CATALOGUE if not arguments.only or fault.func.__name__ in arguments.only]
if not chosen:
    parser.error(f"no fault is named {' or '.join(arguments.only)}")
shuffled = list(itertools.islice(itertools.cycle(random.sample(chosen, len(chosen))), arguments.faults))
# The faults of the elastic job come first.
shuffled.sort(key=lambda fault: fault not in elastic.CATALOGUE)
shuffled = shuffled[arguments.skip :]
# The checks know the usual racks, and a run that was cut short may have left other labels.
lifecycle.mend()
install.install_operator()
for catalogue, throw in ((elastic.CATALOGUE, elastic.run), (faults.CATALOGUE, run)):
    if own := [fault for fault in shuffled if fault in catalogue]:
        throw(own, random)
print(f"Every check held after each of {len(shuffled)} faults, with seed {arguments.seed}.")
