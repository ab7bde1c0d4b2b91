"""`make demo`: from `helm install` to an actor on the right rack, with the files of examples/quickstart."""

import json
from collections import defaultdict

import yaml
from rich.console import Console
from rich.table import Table

from e2e import kube, kuberay
from e2e.elastic import example
from e2e.install import install_operator
from e2e.steering.comparison import compare
from tests.paths import ROOT

NAME = "quickstart"
EXAMPLE = "examples/quickstart"

console = Console(highlight=False, markup=False)


def step(text):
    console.print(f"\n==> {text}", style="bold", soft_wrap=True)


def run_example(namespace, script):
    """Run a script of the example in the head pod, and return the rows that it prints."""
    output = kuberay.execute(NAME, namespace, "python", f"{kuberay.CHECKOUT}/{EXAMPLE}/{script}")
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"component"')]


def quickstart(namespace):
    """Return where each actor says that it runs, and where PACK put the same job."""
    step(f"kubectl apply -f {EXAMPLE}/raycluster.yaml")
    cluster = yaml.safe_load((ROOT / EXAMPLE / "raycluster.yaml").read_text())
    kube.apply(kuberay.adapt(cluster), namespace=namespace)
    kuberay.wait_for_pods(NAME, namespace)
    console.print(
        kube.kubectl(
            "get", "pods", "-o=custom-columns=POD:.metadata.name,NODE:.spec.nodeName", namespace=namespace
        )
    )

    step("python pack.py, for comparison")
    packed = run_example(namespace, "pack.py")

    step(f"kubectl apply -f {EXAMPLE}/placement.yaml && kubectl wait --for=condition=Ready rlp/{NAME}")
    kube.kubectl("apply", "-f", ROOT / EXAMPLE / "placement.yaml", namespace=namespace)
    kube.kubectl("wait", "--for=condition=Ready", f"rlp/{NAME}", "--timeout=300s", namespace=namespace)
    console.print(kube.kubectl("get", "rlp", namespace=namespace), soft_wrap=True)

    step("python driver.py")
    planned = run_example(namespace, "driver.py")
    console.print(comparison(planned, packed))

    step(f"kubectl delete rlp/{NAME}")
    kube.delete("rlp", NAME, namespace)
    return planned, packed


def racks_of_replicas(rows):
    racks = defaultdict(set)
    for row in rows:
        racks[row["component"], row["replica"]].add(row["rack"])
    return racks


def comparison(planned, packed):
    def key(row):
        return row["component"], row["replica"], row["rank"]

    def where(row):
        return f"{row['rack']}  {row['host']}"

    ours, theirs = (len(racks_of_replicas(rows)["train", 0]) for rows in (planned, packed))
    caption = f"Racks that train spans: {ours} with rlplacement, {theirs} with PACK."
    if theirs == ours:
        caption += " PACK knows no racks; this time it was lucky."
    table = Table("component", "replica", "rank", "rlplacement", "Ray's PACK", caption=caption)
    packed_at = {key(row): where(row) for row in packed}
    for row in planned:
        table.add_row(*map(str, key(row)), where(row), packed_at[key(row)])
    return table


def elastic(namespace):
    def show(places):
        for name, actors in places.items():
            console.print(
                f"{name:8}",
                *(f"{each['host']} ({each['rack']}, pid {each['pid']})" for each in actors),
                soft_wrap=True,
            )
        console.print(kube.kubectl("get", "rlp", namespace=namespace), soft_wrap=True)

    step(f"kubectl create -f {example.EXAMPLE}/rayjob.yaml: a RayJob with no workers")
    job = example.Job(namespace)
    show(job.wait_for_engines(2))
    for replicas in (4, 1):
        step(f"kubectl scale rlp/{job.name} --replicas={replicas}")
        job.scale(replicas)
        show(job.wait_for_engines(replicas))
    step(f"kubectl delete rayjob {job.name}")
    job.delete()
    console.print("No pod, cluster, placement or plan is left.")


def main():
    step("Build the image, and helm install rlplacement charts/rlplacement")
    install_operator()
    with kube.temporary_namespace("demo") as namespace:
        quickstart(namespace)
    step("Steering: the same RayCluster on a partly used cluster, without it and with it")
    with kube.temporary_namespace("demo") as namespace:
        compare(namespace)
    with kube.temporary_namespace("demo") as namespace:
        elastic(namespace)


if __name__ == "__main__":
    main()
