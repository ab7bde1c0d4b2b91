{{/* What the pods of all parts share. */}}
{{- define "rlplacement.podMetadata" -}}
{{- $ := first . -}}
labels: {{- merge (include "rlplacement.labels" . | fromYaml) $.Values.podLabels | toYaml | nindent 2 }}
{{- with $.Values.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "rlplacement.podSpec" -}}
{{- $ := first . -}}
serviceAccountName: {{ include "rlplacement.partName" . }}
# A Service's variables would begin with RLPLACEMENT_, as our settings do.
enableServiceLinks: false
securityContext: {{- toYaml $.Values.podSecurityContext | nindent 2 }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* It ends in `env`, so that a part can add variables. */}}
{{- define "rlplacement.container" -}}
{{- $image := .Values.image -}}
{{- if $image.digest -}}
image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  - name: POD_NAME
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  - name: POD_NAMESPACE
    valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
  {{- with .Values.levels }}
  {{- $seen := list }}
  {{- range . }}
  {{- if has .name $seen }}{{ fail (printf "levels: %q is given twice" .name) }}{{ end }}
  {{- $seen = append $seen .name }}
  {{- end }}
  - name: RLPLACEMENT_LEVELS
    value: {{ toJson . | quote }}
  {{- end }}
  {{- with .Values.gpuResources }}
  - name: RLPLACEMENT_GPU_RESOURCES
    value: {{ toJson . | quote }}
  {{- end }}
  - name: RLPLACEMENT_NAMESPACES
    value: {{ toJson .Values.namespaces | quote }}
  - name: RLPLACEMENT_EXCLUDED_NAMESPACES
    value: {{ include "rlplacement.excludedNamespaces" . | quote }}
  - name: RLPLACEMENT_STEERING
    value: {{ quote .Values.steering.enabled }}
  - name: RLPLACEMENT_ANNOTATED_PLACEMENTS
    value: {{ quote .Values.annotatedPlacements.enabled }}
  - name: RLPLACEMENT_RISK_SIGNALS
    value: {{ set (pick .Values.atRisk "taints" "labels" "conditions") "maintenance_lead_seconds" .Values.atRisk.maintenanceLeadSeconds | toJson | quote }}
  - name: RLPLACEMENT_MISSING_GPU_SECONDS
    value: {{ toJson .Values.atRisk.missingGpuSeconds | quote }}
  - name: RLPLACEMENT_MAX_NOTICE_SECONDS
    value: {{ int64 .Values.evacuation.maxNoticeSeconds | quote }}
  - name: RLPLACEMENT_SIZING
    value: {{ and .Values.steering.enabled .Values.sizing.enabled | quote }}
  - name: RLPLACEMENT_CHART_VERSION
    value: {{ quote .Chart.AppVersion }}
  - name: RLPLACEMENT_LOG_LEVEL
    value: {{ quote .Values.logLevel }}
{{- end }}

{{- define "rlplacement.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 3
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{- define "rlplacement.spread" -}}
topologySpreadConstraints:
  {{- range $key := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ $key }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "rlplacement.selector" $ | nindent 8 }}
    matchLabelKeys: [pod-template-hash]
  {{- end }}
{{- end }}
