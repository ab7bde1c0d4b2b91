{{- if .Values.prometheusRule.enabled -}}
{{- $values := .Values.prometheusRule -}}
{{- $rules := list -}}
{{- $known := list -}}
{{- range .Files.Get "alerts.yaml" | replace "NOT_READY_FOR" $values.notReadyFor | fromYamlArray -}}
{{- $known = append $known .alert -}}
{{- if not (has .alert $values.disabled) -}}
{{- $rules = append $rules (set . "labels" (merge (deepCopy $values.alertLabels) .labels)) -}}
{{- end -}}
{{- end -}}
{{- range $values.disabled -}}
{{- if not (has . $known) -}}
{{- fail (printf "prometheusRule.disabled: there is no alert %q; expected one of: %s" . (join ", " $known)) -}}
{{- end -}}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "rlplacement.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (include "rlplacement.labels" (list $ "metrics") | fromYaml) $values.labels | toYaml | nindent 4 }}
spec:
  groups:
    - name: rlplacement
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
