{{- if .Values.rbac.aggregate -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "rlplacement.name" . }}-view
  labels:
    {{- include "rlplacement.labels" (list $ "user-roles") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [rlplacement.io]
    resources: [rlplacements, rlplans]
    verbs: [get, list, watch]
---
# Only the operator writes plans and status.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "rlplacement.name" . }}-edit
  labels:
    {{- include "rlplacement.labels" (list $ "user-roles") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [rlplacement.io]
    resources: [rlplacements]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [rlplacement.io]
    resources: [rlplacements/scale]
    verbs: [get, update, patch]
{{- end }}
