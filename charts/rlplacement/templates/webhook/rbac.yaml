{{- $part := list $ "webhook" -}}
{{- $name := include "rlplacement.partName" $part -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "rlplacement.metadata" $part | nindent 2 }}
---
# Across the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "rlplacement.clusterMetadata" $part | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  {{- if not .Values.webhook.certManager.enabled }}
  # To publish its own certificate authority.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [{{ $name }}]
    verbs: [get, patch]
  {{- end }}
{{- include "rlplacement.bind" (dict "part" $part "role" $name) }}
---
# In the served namespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-served
  labels: {{- include "rlplacement.labels" $part | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  {{- if .Values.evacuation.holdEvictions }}
  # To see whether an evicted pod has bundles, and to store when its notice began.
  - apiGroups: [rlplacement.io]
    resources: [rlplacements]
    verbs: [list]
  - apiGroups: [rlplacement.io]
    resources: [rlplans]
    verbs: [get, create, update]
  {{- end }}
{{- include "rlplacement.bind" (dict "part" $part "role" (print $name "-served") "namespaces" .Values.namespaces) }}
{{- if not .Values.webhook.certManager.enabled }}
---
# In its own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "rlplacement.metadata" $part | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
{{- include "rlplacement.bind" (dict "part" $part "role" $name "kind" "Role" "namespaces" (list .Release.Namespace)) }}
{{- end }}
