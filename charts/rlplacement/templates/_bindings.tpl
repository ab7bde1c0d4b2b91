{{/*
Gives a part's ServiceAccount a role. Takes a dict of: part; role, its name; kind, by default ClusterRole;
namespaces, where it holds, or none for the whole cluster; and annotations.
*/}}
{{- define "rlplacement.bind" -}}
{{- range $namespace := .namespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if $namespace }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ $.role }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "rlplacement.labels" $.part | nindent 4 }}
  {{- with $.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $.kind | default "ClusterRole" }}, name: {{ $.role }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "rlplacement.partName" $.part }}
    namespace: {{ (first $.part).Release.Namespace | quote }}
{{- end }}
{{- end }}
