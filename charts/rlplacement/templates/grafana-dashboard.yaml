{{- if .Values.grafanaDashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rlplacement.name" . }}-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (include "rlplacement.labels" (list $ "metrics") | fromYaml) .Values.grafanaDashboard.labels | toYaml | nindent 4 }}
data:
  rlplacement.json: {{ .Files.Get "dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
