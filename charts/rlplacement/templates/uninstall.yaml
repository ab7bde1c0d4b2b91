{{/*
Once the controller and the webhook are gone, nobody would remove our finalizers or lift our gates. This Job does.
`helm template` prints hooks as plain objects, so it may also run at install: it does nothing while the
controller's Deployment exists.
*/}}
{{- $part := list $ "uninstall" -}}
{{- $name := include "rlplacement.partName" $part -}}
{{- $controller := include "rlplacement.partName" (list $ "controller") -}}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rlplacement.metadata" $part | nindent 2 }}
  annotations: {{- toYaml $hook | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-served
  labels: {{- include "rlplacement.labels" $part | nindent 4 }}
  annotations: {{- toYaml $hook | nindent 4 }}
rules:
  - apiGroups: [rlplacement.io]
    resources: [rlplacements]
    verbs: [get, list, patch]
  {{- if .Values.steering.enabled }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, patch]
  {{- end }}
{{- include "rlplacement.bind" (dict "part" $part "role" (print $name "-served") "namespaces" .Values.namespaces "annotations" $hook) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "rlplacement.metadata" $part | nindent 2 }}
  annotations: {{- toYaml $hook | nindent 4 }}
rules:
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [{{ $controller }}]
    verbs: [get]
{{- include "rlplacement.bind" (dict "part" $part "role" $name "kind" "Role" "namespaces" (list .Release.Namespace) "annotations" $hook) }}
{{- if .Values.admissionPolicy.enabled }}
{{- include "rlplacement.policy" (dict "part" $part "group" "" "resources" (list "pods") "validations" (include "rlplacement.podValidations" .) "annotations" $hook) }}
{{- include "rlplacement.policy" (dict "part" $part "group" "rlplacement.io" "resources" (list "rlplacements") "validations" (include "rlplacement.placementValidations" .) "annotations" $hook) }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "rlplacement.metadata" $part | nindent 2 }}
  annotations: {{- merge (dict "helm.sh/hook-weight" "1") $hook | toYaml | nindent 4 }}
spec:
  backoffLimit: 3
  ttlSecondsAfterFinished: 120
  template:
    metadata: {{- include "rlplacement.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "rlplacement.podSpec" $part | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: uninstall
          command: [python, -m, rlplacement.controller.uninstall]
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          {{- include "rlplacement.container" . | nindent 10 }}
            - {name: RLPLACEMENT_CONTROLLER_DEPLOYMENT, value: {{ $controller }}}
