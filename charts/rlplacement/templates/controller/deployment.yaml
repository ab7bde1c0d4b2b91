{{- $part := list $ "controller" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rlplacement.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  revisionHistoryLimit: 3
  selector:
    matchLabels: {{- include "rlplacement.selector" $part | nindent 6 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  template:
    metadata: {{- include "rlplacement.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "rlplacement.podSpec" $part | nindent 6 }}
      {{- include "rlplacement.spread" $part | nindent 6 }}
      containers:
        - name: controller
          command: [python, -m, rlplacement.controller]
          ports:
            - {name: http, containerPort: 8080}
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          {{- include "rlplacement.probes" . | nindent 10 }}
          {{- include "rlplacement.container" . | nindent 10 }}
            {{- range list "settleTimeout" "reserveTimeout" "releaseTimeout" "pollInterval" }}
            - name: RLPLACEMENT_{{ snakecase . | upper }}_SECONDS
              value: {{ get $.Values.controller (printf "%sSeconds" .) | toJson | quote }}
            {{- end }}
            - name: RLPLACEMENT_PLANNING_MEMORY_MIB
              value: {{ int64 .Values.controller.planningMemoryMiB | quote }}
            {{- if .Values.rayTokens.enabled }}
            - name: RLPLACEMENT_GRANT_TOKENS_COMMAND
              value: {{ include "rlplacement.grantTokens" . | quote }}
            {{- end }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        # This holds only the socket of the server that starts the planning processes.
        - name: tmp
          emptyDir: {sizeLimit: 1Mi}
