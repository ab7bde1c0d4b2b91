{{/*
A ValidatingAdmissionPolicy that judges the writes of one part's service account, and nobody else's. Takes a dict
of: part; group and resources, which it judges; validations, as YAML; and annotations.
*/}}
{{- define "rlplacement.policy" -}}
{{- $account := include "rlplacement.partName" .part -}}
{{- $name := printf "%s-%s" $account (first .resources) -}}
{{- $metadata := dict "name" $name "labels" (include "rlplacement.labels" .part | fromYaml) "annotations" (.annotations | default dict) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [{{ quote .group }}], apiVersions: ["*"], resources: {{ toJson .resources }}, operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: own-service-account
      expression: request.userInfo.username == 'system:serviceaccount:{{ (first .part).Release.Namespace }}:{{ $account }}'
  # With `dyn`, an object's fields can be compared as the keys of a map, so that fields still to come are covered too.
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
  validations: {{- trim .validations | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}

{{/* CEL that is true if two maps differ in no other keys than some. Takes (list NEW OLD KEY...). */}}
{{- define "rlplacement.differOnlyIn" -}}
{{- $new := first . }}{{ $old := index . 1 }}{{ $keys := slice . 2 | toJson -}}
{{ $new }}.all(key, key in {{ $keys }} || (key in {{ $old }} && {{ $new }}[key] == {{ $old }}[key])) && {{ $old }}.all(key, key in {{ $keys }} || key in {{ $new }})
{{- end }}

{{/* The same for a field of the new and the old object, which may be missing. Takes (list PATH KEY...). */}}
{{- define "rlplacement.changesOnly" -}}
{{- $path := first . | replace "." ".?" -}}
{{ include "rlplacement.differOnlyIn" (concat (list (printf "variables.new.?%s.orValue({})" $path) (printf "variables.old.?%s.orValue({})" $path)) (rest .)) }}
{{- end }}

{{/* The same for the metadata, of which the API server changes some fields itself. Takes (list KEY...). */}}
{{- define "rlplacement.changesOnlyMetadata" -}}
{{ include "rlplacement.changesOnly" (concat (list "metadata" "generation" "managedFields" "resourceVersion") .) }}
{{- end }}

{{/* What the controller and the uninstall Job may do to a pod. */}}
{{- define "rlplacement.podValidations" -}}
- message: rlplacement may only lift its own scheduling gate, and give that pod its node and slot
  expression: >-
    request.operation != 'UPDATE' || (
    variables.old.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'rlplacement.io/steering') &&
    variables.new.spec.?schedulingGates.orValue([]) == variables.old.spec.schedulingGates.filter(gate, gate.name != 'rlplacement.io/steering') &&
    {{ include "rlplacement.changesOnly" (list "spec" "schedulingGates" "affinity") }} &&
    {{ include "rlplacement.changesOnlyMetadata" (list "annotations") }} &&
    {{ include "rlplacement.changesOnly" (list "metadata.annotations" "rlplacement.io/slot-id" "rlplacement.io/node" "rlplacement.io/node-rank") }})
{{- /* An Eviction shows only the pod's name. */}}
- message: rlplacement may only evict Ray workers
  expression: request.operation != 'CREATE' || request.name.matches('-worker(-|$)')
- message: rlplacement may only delete Ray workers that are steered
  expression: >-
    request.operation != 'DELETE' || (
    variables.old.metadata.?labels['ray.io/node-type'].orValue('') == 'worker' &&
    ['steer', 'sized-by', 'replica-within', 'slot-id'].map(name, 'rlplacement.io/' + name).exists(key,
    key in variables.old.metadata.?annotations.orValue({}) || key in variables.old.metadata.labels))
{{- end }}

{{/* What the controller and the uninstall Job may do to a placement. Its status is a resource of its own. */}}
{{- define "rlplacement.placementValidations" -}}
- message: rlplacement may only create and delete the placements that annotations ask for
  expression: >-
    request.operation == 'UPDATE' ||
    'rlplacement.io/from-annotation' in (request.operation == 'CREATE' ? variables.new : variables.old).metadata.?labels.orValue({})
- message: a placement from an annotation must be about its owner
  expression: >-
    request.operation != 'CREATE' ||
    variables.new.metadata.?ownerReferences.orValue([]).exists(owner,
    owner.kind == variables.new.spec.clusterRef.?kind.orValue('RayCluster') &&
    owner.name == variables.new.spec.clusterRef.name && owner.name == variables.new.metadata.name)
- message: of a placement's metadata, rlplacement may only change its own finalizer and annotation
  expression: >-
    request.operation != 'UPDATE' || (
    {{ include "rlplacement.changesOnlyMetadata" (list "annotations" "finalizers") }} &&
    {{ include "rlplacement.changesOnly" (list "metadata.annotations" "rlplacement.io/filled-replicas") }} &&
    variables.new.metadata.?finalizers.orValue([]).filter(name, name != 'rlplacement.io/release-groups') ==
    variables.old.metadata.?finalizers.orValue([]).filter(name, name != 'rlplacement.io/release-groups'))
- message: of a spec that somebody else wrote, rlplacement may only change scale.replicas
  expression: >-
    request.operation != 'UPDATE' || 'rlplacement.io/from-annotation' in variables.old.metadata.?labels.orValue({}) || (
    {{ include "rlplacement.changesOnly" (list "spec" "scale") }} &&
    {{ include "rlplacement.changesOnly" (list "spec.scale" "replicas") }})
{{- end }}
