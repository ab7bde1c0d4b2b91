{{- $part := list $ "controller" -}}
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
  {{- if .Values.steering.enabled }}
  # Pods of any namespace take up room on the nodes that steering chooses from.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # So do their claims. These are listed only while pods that claim devices wait for their nodes.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [list]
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
    verbs: [get, list, watch{{ if .Values.steering.enabled }}, patch, delete{{ end }}]
  {{- if .Values.steering.enabled }}
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
  - apiGroups: [ray.io]
    resources: [rayclusters, rayjobs]
    verbs: [get, list, watch]
  {{- if and .Values.steering.enabled .Values.sizing.enabled }}
  # Sizing writes the replicas of the worker groups that ask for it.
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [patch]
  {{- end }}
  - apiGroups: [rlplacement.io]
    resources: [rlplacements]
    verbs: [get, list, watch, patch{{ if .Values.annotatedPlacements.enabled }}, create, delete{{ end }}]
  - apiGroups: [rlplacement.io]
    resources: [rlplacements/status]
    verbs: [patch]
  - apiGroups: [rlplacement.io]
    resources: [rlplans]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
{{- include "rlplacement.bind" (dict "part" $part "role" (print $name "-served") "namespaces" .Values.namespaces) }}
{{- if .Values.rayTokens.enabled }}
{{- range .Values.rayTokens.namespaces }}
{{- if has . (include "rlplacement.excludedNamespaces" $ | fromJsonArray) }}
{{- fail (printf "rayTokens.namespaces: %q is not served, since it is in excludedNamespaces or is the operator's own" .) }}
{{- else if and $.Values.namespaces (not (has . $.Values.namespaces)) }}
{{- fail (printf "rayTokens.namespaces: %q is not served; add it to namespaces, or remove it here" .) }}
{{- end }}
{{- end }}
---
# Only in the namespaces whose owners bind it, or that the values name.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-tokens
  labels: {{- include "rlplacement.labels" $part | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
    {{- with .Values.rayTokens.secretNames }}
    resourceNames: {{ toJson . }}
    {{- end }}
{{- if or .Values.rayTokens.namespaces .Values.rayTokens.secretNames }}
{{- include "rlplacement.bind" (dict "part" $part "role" (print $name "-tokens") "namespaces" (.Values.rayTokens.namespaces | default .Values.namespaces)) }}
{{- end }}
{{- include "rlplacement.keepTokensOfRunningJobs" . }}
{{- end }}
---
# In its own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "rlplacement.metadata" $part | nindent 2 }}
rules:
  # Kubernetes can't limit `create` by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [rlplacement-controller]
    verbs: [get, update]
{{- include "rlplacement.bind" (dict "part" $part "role" $name "kind" "Role" "namespaces" (list .Release.Namespace)) }}
