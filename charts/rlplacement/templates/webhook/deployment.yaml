{{- $part := list $ "webhook" -}}
{{- $name := include "rlplacement.partName" $part -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rlplacement.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  revisionHistoryLimit: 3
  selector:
    matchLabels: {{- include "rlplacement.selector" $part | nindent 6 }}
  # An old pod ends only once a new one serves, and goes on answering for some seconds by itself.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  template:
    metadata: {{- include "rlplacement.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "rlplacement.podSpec" $part | nindent 6 }}
      {{- include "rlplacement.spread" $part | nindent 6 }}
      containers:
        - name: webhook
          command: [python, -m, rlplacement.webhook]
          ports:
            - {name: https, containerPort: 9443}
            - {name: http, containerPort: 8080}
          resources: {{- toYaml .Values.webhook.resources | nindent 12 }}
          {{- include "rlplacement.probes" . | nindent 10 }}
          {{- include "rlplacement.container" . | nindent 10 }}
            - {name: RLPLACEMENT_WEBHOOK_SERVICE, value: {{ $name }}}
      {{- if .Values.webhook.certManager.enabled }}
            - {name: RLPLACEMENT_WEBHOOK_CERTIFICATE_DIR, value: /certificate}
          volumeMounts:
            - {name: certificate, mountPath: /certificate, readOnly: true}
      volumes:
        - name: certificate
          secret: {secretName: {{ $name }}-tls}
      {{- else }}
            - {name: RLPLACEMENT_WEBHOOK_SECRET, value: {{ $name }}}
            - {name: RLPLACEMENT_WEBHOOK_CONFIGURATION, value: {{ $name }}}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "rlplacement.metadata" $part | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "rlplacement.selector" $part | nindent 6 }}
