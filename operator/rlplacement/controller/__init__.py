"""The controller: gather one snapshot, decide, act. Any event only means "look again".

    run     app, lease, queue, and reconciler, which takes each Ray cluster through the three steps
    gather  Kubernetes: watches -> objects -> cache -> targets
            Ray: observer -> live_hosts -> view; health compares that with the plan
            snapshot holds both
    decide  decide chooses a step; planning and autoscaling turn a survey into a plan or a verdict. All pure
    act     act takes the step; writer, plan_store, status and events write to Kubernetes

`steering` is the leader's second duty, and `uninstall` runs once the chart is removed.
"""
