{{/* The command with which a namespace's owner lets the controller read Ray's tokens there. It lacks only -n. */}}
{{- define "rlplacement.grantTokens" -}}
{{- $controller := include "rlplacement.partName" (list . "controller") -}}
kubectl create rolebinding {{ include "rlplacement.name" . }}-tokens --clusterrole={{ $controller }}-tokens --serviceaccount={{ .Release.Namespace }}:{{ $controller }}
{{- end }}

{{/* Says which Secrets the release lets the controller read. */}}
{{- define "rlplacement.secretAccess" -}}
{{- $tokens := .Values.rayTokens -}}
{{- if not $tokens.enabled -}}
The controller may read no Secret, so it cannot reach a Ray cluster whose token is in one.
{{- else -}}
The controller may read
{{- if $tokens.secretNames }} the Secrets named {{ join ", " $tokens.secretNames }}
{{- else if $tokens.namespaces }} any Secret
{{- else }} no Secret
{{- end }}
{{- if or $tokens.secretNames $tokens.namespaces }}
{{- with $tokens.namespaces | default .Values.namespaces }} in: {{ join ", " . }}{{ else }} in every namespace{{ end }}
{{- end }}.
To let it reach Ray clusters that have a token, the owner of their namespace runs:

  {{ include "rlplacement.grantTokens" . }} -n NAMESPACE
{{- end }}
{{- end }}

{{/*
Stops an upgrade that would take away the token of a Ray cluster in which a placement holds groups. That job would
run on, but nothing would repair it. `helm template` sees no cluster, and so checks nothing.
*/}}
{{- define "rlplacement.keepTokensOfRunningJobs" -}}
{{- if and .Release.IsUpgrade (.Capabilities.APIVersions.Has "rlplacement.io/v1alpha1") }}
{{- $rbac := "rbac.authorization.k8s.io/v1" }}
{{- $controller := include "rlplacement.partName" (list . "controller") }}
{{- $role := print $controller "-tokens" }}
{{- $tokens := .Values.rayTokens }}
{{- /* Until this upgrade, the release may have granted Secrets in all namespaces that it serves. */}}
{{- $grantedEverywhere := lookup $rbac "ClusterRoleBinding" "" $role }}
{{- range (lookup $rbac "ClusterRole" "" (print $controller "-served")).rules }}
{{- $grantedEverywhere = or $grantedEverywhere (has "secrets" .resources) }}
{{- end }}
{{- $cutOff := list }}
{{- range (lookup "rlplacement.io/v1alpha1" "RLPlacement" "" "").items }}
{{- $namespace := .metadata.namespace }}
{{- $staysGranted := or (has $namespace $tokens.namespaces) (and $tokens.secretNames (not $tokens.namespaces)) }}
{{- $staysServed := and (or (not $.Values.namespaces) (has $namespace $.Values.namespaces)) (not (has $namespace $.Values.excludedNamespaces)) }}
{{- if and (.status).plan (.status).cluster $staysServed (not $staysGranted) (not (has $namespace $cutOff)) }}
{{- $wasGranted := $grantedEverywhere }}
{{- range (lookup $rbac "RoleBinding" $namespace "").items }}
{{- if eq .metadata.name $role }}{{ $wasGranted = true }}{{ else if eq .roleRef.name $role }}{{ $staysGranted = true }}{{ end }}
{{- end }}
{{- $cluster := (lookup "ray.io/v1" "RayCluster" $namespace .status.cluster).spec | default dict }}
{{- $hasToken := eq (($cluster.authOptions).mode | default "") "token" }}
{{- range ((($cluster.headGroupSpec).template).spec).containers }}
{{- range .env }}{{ $hasToken = or $hasToken (and (eq .name "RAY_AUTH_TOKEN") (.valueFrom).secretKeyRef) }}{{ end }}
{{- end }}
{{- if and $hasToken $wasGranted (not $staysGranted) }}{{ $cutOff = append $cutOff $namespace }}{{ end }}
{{- end }}
{{- end }}
{{- with $cutOff }}
{{- $commands := list }}
{{- range . }}{{ $commands = append $commands (printf "  %s -n %s" (include "rlplacement.grantTokens" $) .) }}{{ end }}
{{- fail (printf "this upgrade would keep the controller from the Ray tokens of running jobs, so nothing was changed. Add those namespaces to rayTokens.namespaces, or first run:\n%s\n" (join "\n" $commands)) }}
{{- end }}
{{- end }}
{{- end }}
