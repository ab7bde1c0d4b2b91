# The rules of templates/prometheusrule.yaml. They are not a template, so that Helm leaves Prometheus's braces alone.
# Every controller replica reports the gauges. Each rule joins them, so that a restart or a new leader does not
# start its wait again. Each alert has an entry in docs/tasks/troubleshooting.md.

- alert: RLPlacementNotReady
  expr: max by (namespace, placement) (rlplacement_ready) == 0
  for: NOT_READY_FOR
  labels: {severity: warning}
  annotations:
    summary: A placement has not been Ready for NOT_READY_FOR.
    description: "`kubectl get rlp -n {{ $labels.namespace }} {{ $labels.placement }} -o wide` says why."

- alert: RLPlacementAtRisk
  expr: max by (namespace, placement) (rlplacement_nodes_at_risk) > 0
  for: 1m
  labels: {severity: warning}
  annotations:
    summary: A job runs on nodes that may go soon.
    description: >-
      `kubectl rlplacement status -n {{ $labels.namespace }} {{ $labels.placement }}` names the nodes
      ({{ $value }}), the cause and the ranks.

- alert: RLPlacementNoSpareLeft
  expr: >-
    max by (namespace, placement) (rlplacement_missing_spare_hosts) > 0
    and max by (namespace, placement) (rlplacement_spare_hosts) == 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: A placement that asks for spare hosts has none.
    description: >-
      The next repair of {{ $labels.namespace }}/{{ $labels.placement }} will have no running host to move to.
      Its condition Degraded says where spares are missing.

# The gauge alone would miss a job that trains again between two scrapes.
- alert: RLPlacementStalled
  expr: >-
    max by (namespace, placement) (rlplacement_stalled) > 0
    or max by (namespace, placement) (increase(rlplacement_incidents_total{cause="Stalled"}[15m])) > 0
  labels: {severity: warning}
  annotations:
    summary: A job has stopped making progress, and was restarted.
    description: >-
      Its log has the workers' stacks, and `kubectl rlplacement history -n {{ $labels.namespace }}
      {{ $labels.placement }}` shows how often that has happened.

- alert: RLPlacementPodsGated
  expr: max(rlplacement_steering_gated_pods) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: Ray pods have been waiting for steering for 15 minutes.
    description: "Pods at the gate: {{ $value }}. The Events of their RayClusters say why."

- alert: RLPlacementPodsUnlabelled
  expr: max(rlplacement_unlabelled_pods) > 0
  for: 5m
  labels: {severity: info}
  annotations:
    summary: Ray pods started without their topology labels.
    description: "Pods that the webhook missed: {{ $value }}. `kubectl rlplacement doctor -A` names them."

# Without this one, a controller that is down would silence all of the others.
- alert: RLPlacementNoLeader
  expr: absent(rlplacement_leader == 1)
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: No rlplacement controller leads, or Prometheus scrapes none.
    description: Running jobs keep their groups, but nothing is placed, steered or repaired.
