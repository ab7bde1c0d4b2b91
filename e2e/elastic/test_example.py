from e2e import kube
from e2e.cluster.layout import RACK_OF
from e2e.elastic.example import Job


def test_one_rayjob_with_no_workers_runs_scales_and_leaves_nothing(operator, namespace):
    job = Job(namespace)
    first = job.wait_for_engines(2)
    assert len({RACK_OF[each["host"]] for each in first["train"]}) == 1
    job.scale(3)
    grown = job.wait_for_engines(3)
    assert (grown["train"], grown["rollout"][:2]) == (first["train"], first["rollout"])
    job.scale(1)
    assert job.wait_for_engines(1) == {"train": first["train"], "rollout": first["rollout"][:1]}
    header, row = map(str.split, kube.kubectl("get", "rlp", namespace=namespace).splitlines())
    shown = dict(zip(header, row, strict=True))
    assert (shown["READY"], shown["PLACED"], shown["WANTED"]) == ("True", "1", "1")
    job.delete()
