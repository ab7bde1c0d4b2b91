# The comment above a value is its documentation, and `@schema` adds to the type that its default implies.
# `make generate` writes values.schema.json and docs/reference/values.md from this file.

image:
  # Where you pushed the image that you built from the Dockerfile. No image is published.
  # @schema {minLength: 1}
  repository: localhost/rlplacement
  # Empty means the chart's version.
  tag: ""
  # Pins the image, as `sha256:...`. It wins over the tag.
  # @schema {pattern: "^(sha256:[0-9a-f]{64})?$"}
  digest: ""
  # When the kubelet pulls the image.
  # @schema {enum: [Always, IfNotPresent, Never]}
  pullPolicy: IfNotPresent
  # Names of Secrets to pull it with.
  # @schema {items: {type: string}}
  pullSecrets: []

# The levels, wide to narrow, such as `[{name: rack, nodeLabels: [example.com/rack]}]`. The first of a level's
# labels that a node has wins. Empty means `zone`, `block` and `rack` with the labels of the known clouds.
# @schema maxItems: 7
# @schema items:
# @schema   type: object
# @schema   additionalProperties: false
# @schema   required: [name, nodeLabels]
# @schema   properties:
# @schema     name: {type: string, pattern: "^[a-z]([-a-z0-9]{0,30}[a-z0-9])?$", not: {enum: [host, slot]}}
# @schema     nodeLabels: {type: array, minItems: 1, items: {type: string, minLength: 1}}
levels: []

# The Kubernetes resources that count as GPUs. Empty means those of the known vendors.
# @schema {items: {type: string, minLength: 1}}
gpuResources: []

# The namespaces to serve, which must exist. The operator gets rights in these only. Empty means all.
# @schema {uniqueItems: true, items: {type: string, pattern: "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"}}
namespaces: []

# Namespaces to leave alone. The operator's own is always left alone.
# @schema {items: {type: string, pattern: "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"}}
excludedNamespaces: [kube-system]

# The least severe messages that are logged.
# @schema {enum: [debug, info, warning, error]}
logLevel: info

steering:
  # Send pods that ask for it to their planned nodes. Off, the operator can neither patch nor delete a pod.
  enabled: true

annotatedPlacements:
  # Keep an RLPlacement for each RayJob or RayCluster that has the annotation `rlplacement.io/placement`. Off, the
  # operator can neither create nor delete a placement.
  enabled: true

atRisk:
  # The taints that put a node at risk, each as `key` or `key=value`. In all three lists, `*` matches any text.
  # @schema {items: {type: string, minLength: 1}}
  taints:
    - karpenter.sh/disrupted
    - ToBeDeletedByClusterAutoscaler
    - cloud.google.com/impending-node-termination
    - aws-node-termination-handler/*
  # The node labels that do, each as `key` or `key=value`.
  # @schema {items: {type: string, minLength: 1}}
  labels:
    - cloud.google.com/scheduled-maintenance-time
    - cloud.google.com/active-node-maintenance=ONGOING
  # The node conditions that do, each as `type=status`, or as `type` for the status True.
  # @schema {items: {type: string, minLength: 1}}
  conditions:
    - Gpu*Watch
    - SysLogsXIDError
    - SysLogsGPUFallenOff
    - CSPMaintenance
    - KernelDeadlock
    - ReadonlyFilesystem
    - XfsShutdown
    - VMEventScheduled
    - AcceleratedHardwareReady=False
    - ContainerRuntimeReady=False
    - KernelReady=False
    - NetworkingReady=False
    - StorageReady=False
  # How long before the date in GKE's `scheduled-maintenance-time` that label begins to count. Keep it well above
  # `evacuation.maxNoticeSeconds`.
  # @schema {type: number, minimum: 0}
  maintenanceLeadSeconds: 3600
  # How long GPUs must be missing before their node is at risk. A device plugin must restart in less.
  # @schema {type: number, minimum: 0}
  missingGpuSeconds: 60

evacuation:
  # Make drains wait for placements that evacuate. Off, the webhook has no rights on placements or plans.
  holdEvictions: true
  # No placement's `noticeSeconds` counts for more than this, so that no tenant can hold up a drain for long.
  # @schema {minimum: 0}
  maxNoticeSeconds: 900

sizing:
  # Add and remove the pods of worker groups that ask for it with `sized-by`. It needs steering. Off, the operator
  # cannot patch a RayCluster.
  enabled: true

rayTokens:
  # Install the role with which a namespace's owner lets the controller read Secrets there by name, to reach Ray
  # clusters that ask for a token. By itself it grants nothing, and it never allows listing them.
  enabled: true
  # The namespaces in which the chart binds that role itself. Each must exist and be served.
  # @schema {uniqueItems: true, items: {type: string, pattern: "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"}}
  namespaces: []
  # The only Secrets that the role covers. Empty means any. With no `rayTokens.namespaces`, the chart grants these
  # Secrets wherever the operator has rights.
  # @schema {items: {type: string, minLength: 1}}
  secretNames: []

admissionPolicy:
  # Hold the operator's service accounts to the fields and names that they need, which RBAC cannot do.
  enabled: true

controller:
  # One replica is the leader, and the others wait to take over.
  # @schema {minimum: 0}
  replicas: 2
  # If workers are missing, how long their number must stay the same before the first plan is made without them.
  # @schema {type: number, exclusiveMinimum: 0}
  settleTimeoutSeconds: 120
  # How long groups may stay pending before they are rolled back.
  # @schema {type: number, exclusiveMinimum: 0}
  reserveTimeoutSeconds: 120
  # How long a deleted placement waits for a Ray cluster that can't be reached.
  # @schema {type: number, exclusiveMinimum: 0}
  releaseTimeoutSeconds: 120
  # How often Ray is asked for its nodes and groups. At rest, every fourth poll lists the groups.
  # @schema {type: number, exclusiveMinimum: 0}
  pollIntervalSeconds: 5
  # The memory that all planning may use at once, in MiB. Keep it well under the container's limit.
  # @schema {minimum: 64}
  planningMemoryMiB: 1024
  # The container's resources. A CPU limit would slow down planning.
  # @schema {type: object}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}

webhook:
  # A Ray pod that starts while no replica answers gets no topology labels.
  # @schema {minimum: 0}
  replicas: 2
  # How long the API server waits for an answer before it goes on without one.
  # @schema {minimum: 1, maximum: 30}
  timeoutSeconds: 10
  # The container's resources. A CPU limit would slow down bursts of pods.
  # @schema {type: object}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  certManager:
    # Have cert-manager issue the certificate. Off, the webhook issues and renews its own.
    enabled: false
    # The issuer, such as `{kind: ClusterIssuer, name: internal}`; it must fill in `ca.crt`. Empty makes an
    # authority for this release.
    issuerRef: {}

crds:
  # Install and upgrade the CRDs with the chart. An uninstall always leaves them, and so your placements.
  install: true

rbac:
  # Let the built-in `view`, `edit` and `admin` roles cover placements.
  aggregate: true

serviceMonitor:
  # Create a ServiceMonitor for the Prometheus operator.
  enabled: false
  # How often to scrape.
  interval: 30s
  # Labels by which your Prometheus selects it.
  # @schema {additionalProperties: {type: string}}
  labels: {}

prometheusRule:
  # Create a PrometheusRule with the alerts of the troubleshooting page, for the Prometheus operator.
  enabled: false
  # Labels by which your Prometheus selects it.
  # @schema {additionalProperties: {type: string}}
  labels: {}
  # Labels for every alert, such as a team to route by. `severity` replaces each alert's own.
  # @schema {additionalProperties: {type: string}}
  alertLabels: {}
  # How long a placement may be not Ready before it raises an alert. Allow for your slowest image pull.
  # @schema {minLength: 2, pattern: "^([0-9]+d)?([0-9]+h)?([0-9]+m)?([0-9]+s)?$"}
  notReadyFor: 15m
  # The names of alerts to leave out.
  # @schema {items: {type: string}}
  disabled: []

grafanaDashboard:
  # Create a ConfigMap with the dashboard of the jobs' histories, for Grafana's sidecar to load.
  enabled: false
  # Labels by which that sidecar selects it.
  # @schema {additionalProperties: {type: string}}
  labels: {grafana_dashboard: "1"}

# Where the operator's pods may run. Keep them off the GPU nodes whose loss they are to repair.
# @schema {additionalProperties: {type: string}}
nodeSelector: {}
# Tolerations of the operator's pods.
# @schema {items: {type: object}}
tolerations: []
# Affinity of the operator's pods. Replicas spread over nodes and zones in any case.
affinity: {}
# Priority class of the operator's pods.
priorityClassName: ""
# More labels for the operator's pods.
# @schema {additionalProperties: {type: string}}
podLabels: {}
# Annotations for the operator's pods.
# @schema {additionalProperties: {type: string}}
podAnnotations: {}
# The pods' security context. The user, 65532, comes from the image, so OpenShift may choose another.
# @schema {type: object}
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
# The containers' security context.
# @schema {type: object}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
