"""The demo, checked against what Kubernetes says about the nodes."""

from collections import Counter

from e2e import demo
from e2e.cluster.layout import RACK_OF
from e2e.placements import Ray


def test_each_actor_runs_where_the_quickstart_asks(operator, namespace):
    planned, packed = demo.quickstart(namespace)

    def hosts(component):
        return [row["host"] for row in planned if row["component"] == component]

    for rows in (planned, packed):
        assert Counter(row["component"] for row in rows) == {"train": 8, "rollout": 8, "env": 2, "buffer": 2}
        assert all(row["rack"].endswith(RACK_OF[row["host"]]) for row in rows)
    train, rollout = hosts("train"), hosts("rollout")
    assert len({RACK_OF[host] for host in train}) == 1
    assert [len(set(four)) for four in (train[:4], train[4:], rollout[:4], rollout[4:])] == [1, 1, 1, 1]
    assert len({*train, *rollout}) == 4
    assert sorted(hosts("buffer")) == sorted(set(train))
    assert set(hosts("env")) <= set(rollout)
    assert demo.comparison(planned, packed).caption.startswith("Racks that train spans: 1 with rlplacement")
    assert Ray(demo.NAME, namespace).all_groups() == []
