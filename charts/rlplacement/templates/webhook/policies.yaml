{{- define "rlplacement.noticeValidations" -}}
- message: the webhook may only write the notices of a RayCluster, which that cluster owns
  expression: >-
    variables.new.metadata.?ownerReferences.orValue([]).exists(owner,
    owner.kind == 'RayCluster' && request.name == 'notices-' + owner.uid)
- message: the webhook may not change the metadata of an RLPlan
  expression: >-
    request.operation != 'UPDATE' || ({{ include "rlplacement.changesOnlyMetadata" list }})
{{- end }}

{{- define "rlplacement.configurationValidations" -}}
- message: of its configurations, the webhook may only change caBundle
  expression: >-
    {{ include "rlplacement.changesOnlyMetadata" list }} &&
    variables.new.webhooks.map(hook, hook.name) == variables.old.webhooks.map(hook, hook.name) &&
    variables.new.webhooks.all(hook, variables.old.webhooks.all(before, before.name != hook.name || (
    {{ include "rlplacement.differOnlyIn" (list "hook" "before" "clientConfig") }} &&
    {{ include "rlplacement.differOnlyIn" (list "hook.clientConfig" "before.clientConfig" "caBundle") }})))
{{- end }}

{{- if .Values.admissionPolicy.enabled }}
{{- $part := list $ "webhook" }}
{{- include "rlplacement.policy" (dict "part" $part "group" "rlplacement.io" "resources" (list "rlplans") "validations" (include "rlplacement.noticeValidations" .)) }}
{{- include "rlplacement.policy" (dict "part" $part "group" "admissionregistration.k8s.io" "resources" (list "mutatingwebhookconfigurations" "validatingwebhookconfigurations") "validations" (include "rlplacement.configurationValidations" .)) }}
{{- end }}
