{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "rlplacement.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (include "rlplacement.labels" (list $ "metrics") | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rlplacement
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  endpoints:
    - port: metrics
      # Prometheus would otherwise replace a placement's `namespace` label with the operator's namespace.
      honorLabels: true
      interval: {{ quote .Values.serviceMonitor.interval }}
{{- end }}
