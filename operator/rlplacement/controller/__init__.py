"""The controller process. Only the replica that holds the Lease acts. Start reading at `reconciler`.

running      app starts everything, lease elects the leader, and queue runs each loop
             subprocesses do the planning, so that no tenant can stall the leader
             quota caps the memory that the leader gives to one namespace
reading      watches fills the cache with Kubernetes objects, and a poller keeps a ray_view of each cluster
             pollers decides when each of those asks Ray
reconciler   takes each Ray cluster through these stages:
             observe  observer gathers its targets, their health in Ray and the notices about their nodes
             assign   assigner chooses nodes for pods, in turns with other clusters and given their usage
                      racks narrows a small job's search to one rack
                      decide chooses a placement's next step; proposal and pinning tie its ranks to Ray nodes
             move     moves gives drivers notice before a healthy group ends; evacuation_proposal finds room
             apply    apply/ changes sizes, gates and groups, and the writer stores statuses and Events
specs        is the loop that keeps the placement that an annotation asks for, and fills in its scale
maintenance  is the loop that puts a node at risk shortly before its scheduled maintenance
history/     is the loop that stores what each job has lost, and to what
uninstall    runs once, after the chart is removed
"""
