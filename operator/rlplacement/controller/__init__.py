"""The controller process. Only the replica that holds the Lease acts.

running      app starts everything, lease elects the leader, and queue runs each loop
             subprocesses do the planning, so that no tenant can stall the leader
             quota caps the memory that the leader gives to one namespace
reading      watches fills the cache with Kubernetes objects, and poller keeps a ray_view of each cluster
placements   is the loop that takes each RLPlacement through these three stages:
             1. snapshot gathers its targets (which cluster), its stored plan and its health in Ray
             2. decide chooses the next step, and proposal works out a new plan, which pinning ties to Ray's
                nodes. evacuation and evacuation_proposal do the same for nodes at risk. All are pure
             3. steps carries the step out, in Ray and through the writer, with its status and events
specs        is the loop that keeps the placement that an annotation asks for, and fills in its scale
notices      is the loop that stores since when nodes are at risk; at_risk reports a plan's share of them
maintenance  is the loop that puts a node at risk shortly before its scheduled maintenance
steering/    is the loop that sizes worker groups and chooses nodes for gated pods
history/     is the loop that stores what each job has lost, and to what
uninstall    runs once, after the chart is removed
"""
