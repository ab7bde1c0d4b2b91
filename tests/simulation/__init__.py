"""Runs the real controller against an in-memory Kubernetes and Ray, on a virtual clock.

    def test_a_lost_pod_is_replaced(simulate):
        sim = simulate(nodes(2, 2))
        sim.apply(ray_cluster(workers(replicas=2, steer="job")), placement(component("train", gpu=4)))
        sim.wait_for("job")
        sim.delete("pods", sim.cluster().pods()[0]["metadata"]["name"])
        sim.run(60)
        assert sim.is_ready("job")

Tests use `simulation` (act and look), `cluster_view` (one RayCluster) and `manifests`. The rest:

    clock          the event loop whose time jumps to the next timer
    controller     the only module that imports the controller's code
    network        carries the controller's calls, and delays, fails or intercepts them on request
    api_server     stores objects; `selectors` filters them
    kuberay, webhook, scheduler, kubelets     turn a RayCluster into running Ray nodes
    drains         evicts pods through the real webhook, as `kubectl drain` does
    ray_state      a Ray cluster's nodes, placement groups, actors and key-value store
    ray_dashboard  Ray's HTTP API; `ray_jobs` runs the real reservation script against `ray_state`

The stand-ins share no logic with the operator, except that `webhook` and `drains` call the real hooks. Where
they and the real cluster of `e2e/` disagree, the stand-ins are wrong.
"""
