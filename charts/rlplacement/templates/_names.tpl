{{/* A template that is about one part takes (list $ "webhook"), (list $ "controller") or (list $ "uninstall"). */}}

{{- define "rlplacement.name" -}}
{{- $name := ternary .Release.Name (printf "%s-rlplacement" .Release.Name) (contains "rlplacement" .Release.Name) -}}
{{ $name | trunc 48 | trimSuffix "-" }}
{{- end }}

{{- define "rlplacement.partName" -}}
{{ include "rlplacement.name" (first .) }}-{{ last . }}
{{- end }}

{{- define "rlplacement.selector" -}}
app.kubernetes.io/name: rlplacement
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "rlplacement.labels" -}}
{{- $ := first . -}}
{{ include "rlplacement.selector" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "rlplacement.clusterMetadata" -}}
name: {{ include "rlplacement.partName" . }}
labels: {{- include "rlplacement.labels" . | nindent 2 }}
{{- end }}

{{- define "rlplacement.metadata" -}}
namespace: {{ (first .).Release.Namespace | quote }}
{{ include "rlplacement.clusterMetadata" . }}
{{- end }}

{{- define "rlplacement.excludedNamespaces" -}}
{{- $excluded := append .Values.excludedNamespaces .Release.Namespace | uniq -}}
{{- range .Values.namespaces -}}
{{- if has . $excluded -}}
{{- fail (printf "namespaces: %q can't be served, since it is in excludedNamespaces or is the operator's own" .) -}}
{{- end -}}
{{- end -}}
{{ toJson $excluded }}
{{- end }}
