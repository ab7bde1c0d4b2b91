{{/* The rule that lets the controller read Ray tokens. */}}
{{- define "rlplacement.tokenRule" -}}
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
  {{- with .Values.rayTokens.secretNames }}
  resourceNames: {{ toJson . }}
  {{- end }}
{{- end }}

{{/*
Says which Secrets the controller may read. It reads the rendered roles and bindings, and not the values, so that
the notes cannot disagree with what is installed.
*/}}
{{- define "rlplacement.secretAccess" -}}
{{- $secretsOfRole := dict }}
{{- $secrets := "" }}
{{- $namespaces := list }}
{{- range include (print .Template.BasePath "/controller/rbac.yaml") . | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- range $object.rules }}
{{- if has "secrets" .resources }}
{{- $which := ternary "any Secret" (print "the Secrets named " (join ", " .resourceNames)) (empty .resourceNames) }}
{{- $_ := set $secretsOfRole (print $object.kind $object.metadata.name) $which }}
{{- end }}
{{- end }}
{{- with $object.roleRef }}
{{- with get $secretsOfRole (print .kind .name) }}
{{- $secrets = . }}
{{- $namespaces = append $namespaces $object.metadata.namespace | compact }}
{{- end }}
{{- end }}
{{- end }}
{{- if not $secrets -}}
The controller may read no Secret, so it cannot reach a Ray cluster whose token is in one.
{{- else if $namespaces -}}
The controller may read {{ $secrets }} in: {{ join ", " $namespaces }}.
{{- else -}}
The controller may read {{ $secrets }} in every namespace, kube-system included.
It needs only Ray's tokens. To limit it to the namespaces of your Ray clusters, upgrade with:

  --set 'rayTokens.namespaces={team-a,team-b}'
{{- end }}
{{- end }}
