{{- define "rlplacement.clusterValidations" -}}
- message: of a RayCluster, rlplacement may only change worker groups and its own annotation
  expression: >-
    {{ include "rlplacement.changesOnly" (list "spec" "workerGroupSpecs") }} &&
    {{ include "rlplacement.changesOnlyMetadata" (list "annotations") }} &&
    {{ include "rlplacement.changesOnly" (list "metadata.annotations" "rlplacement.io/sized") }}
- message: rlplacement may not add, remove or rename a worker group
  expression: >-
    variables.new.spec.?workerGroupSpecs.orValue([]).map(group, group.groupName) ==
    variables.old.spec.?workerGroupSpecs.orValue([]).map(group, group.groupName)
- message: rlplacement may only change replicas, minReplicas and workersToDelete, in worker groups that have sized-by
  expression: >-
    variables.new.spec.?workerGroupSpecs.orValue([]).all(group, variables.old.spec.workerGroupSpecs.all(before,
    before.groupName != group.groupName || before == group || (
    ('rlplacement.io/sized-by' in before.template.?metadata.?annotations.orValue({}) ||
    'rlplacement.io/sized-by' in before.template.?metadata.?labels.orValue({})) &&
    {{ include "rlplacement.differOnlyIn" (list "group" "before" "replicas" "minReplicas" "scaleStrategy") }} &&
    {{ include "rlplacement.differOnlyIn" (list "group.?scaleStrategy.orValue({})" "before.?scaleStrategy.orValue({})" "workersToDelete") }})))
{{- end }}

{{- define "rlplacement.leaseValidations" -}}
- message: rlplacement may only write its own Lease
  expression: request.name == 'rlplacement-controller'
{{- end }}

{{- if .Values.admissionPolicy.enabled }}
{{- $part := list $ "controller" }}
{{- include "rlplacement.policy" (dict "part" $part "group" "" "resources" (list "pods" "pods/eviction") "validations" (include "rlplacement.podValidations" .)) }}
{{- include "rlplacement.policy" (dict "part" $part "group" "ray.io" "resources" (list "rayclusters") "validations" (include "rlplacement.clusterValidations" .)) }}
{{- include "rlplacement.policy" (dict "part" $part "group" "rlplacement.io" "resources" (list "rlplacements") "validations" (include "rlplacement.placementValidations" .)) }}
{{- include "rlplacement.policy" (dict "part" $part "group" "coordination.k8s.io" "resources" (list "leases") "validations" (include "rlplacement.leaseValidations" .)) }}
{{- end }}
