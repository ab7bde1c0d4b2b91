{{- define "rlplacement.configurationMetadata" -}}
{{- $part := list $ "webhook" -}}
{{ include "rlplacement.clusterMetadata" $part }}
annotations:
  {{- /* AKS would otherwise take over namespaceSelector, and Helm's next upgrade would conflict with it. */}}
  admissions.enforcer/disabled: "true"
  {{- if .Values.webhook.certManager.enabled }}
  cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ include "rlplacement.partName" $part }}
  {{- end }}
{{- end -}}

{{- define "rlplacement.notTheController" -}}
- name: not-the-controller
  expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "rlplacement.partName" (list . "controller") }}'
{{- end -}}

{{/* Takes (list $ PATH). No caBundle: the webhook or cert-manager writes it, and an upgrade leaves it alone. */}}
{{- define "rlplacement.webhook" -}}
{{- $ := first . -}}
admissionReviewVersions: [v1]
sideEffects: {{ if eq (last .) "/validate-evictions" }}NoneOnDryRun{{ else }}None{{ end }}
failurePolicy: Ignore
timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
clientConfig:
  service:
    name: {{ include "rlplacement.partName" (list $ "webhook") }}
    namespace: {{ quote $.Release.Namespace }}
    path: {{ last . }}
namespaceSelector:
  matchExpressions:
    - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ include "rlplacement.excludedNamespaces" $ }}}
    {{- with $.Values.namespaces }}
    - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
{{- end -}}

apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {{- include "rlplacement.configurationMetadata" . | nindent 2 }}
webhooks:
  - name: pods.rlplacement.io
    {{- include "rlplacement.webhook" (list $ "/mutate-pods") | nindent 4 }}
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: ray.io/cluster, operator: Exists}
        - {key: ray.io/node-type, operator: In, values: [head, worker]}
  - name: bindings.rlplacement.io
    {{- include "rlplacement.webhook" (list $ "/mutate-bindings") | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/binding, bindings], scope: Namespaced}
    # A Binding has no labels to select by, only the pod's name.
    matchConditions:
      - name: kuberay-pod-name
        expression: object.metadata.name.matches('-(head|worker)(-|$)')
  {{- if and .Values.steering.enabled .Values.sizing.enabled }}
  - name: clusters.rlplacement.io
    {{- include "rlplacement.webhook" (list $ "/mutate-clusters") | nindent 4 }}
    rules:
      - {apiGroups: [ray.io], apiVersions: [v1], operations: [UPDATE], resources: [rayclusters], scope: Namespaced}
    matchConditions:
      - name: sized
        expression: has(oldObject.metadata.annotations) && 'rlplacement.io/sized' in oldObject.metadata.annotations
      {{- include "rlplacement.notTheController" . | nindent 6 }}
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{- include "rlplacement.configurationMetadata" . | nindent 2 }}
webhooks:
  - name: rlplacements.rlplacement.io
    {{- include "rlplacement.webhook" (list $ "/validate-placements") | nindent 4 }}
    rules:
      - {apiGroups: [rlplacement.io], apiVersions: [v1alpha1], operations: [CREATE, UPDATE], resources: [rlplacements], scope: Namespaced}
    # A finalizer can always be removed, also from a placement that is no longer valid.
    matchConditions:
      - name: spec-changed
        expression: oldObject == null || object.spec != oldObject.spec
  {{- if .Values.evacuation.holdEvictions }}
  - name: evictions.rlplacement.io
    {{- include "rlplacement.webhook" (list $ "/validate-evictions") | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction], scope: Namespaced}
    # An Eviction has no labels to select by, only the pod's name.
    matchConditions:
      - name: kuberay-worker-name
        expression: request.name.matches('-worker(-|$)')
      {{- /* The controller evicts a pod only once its drivers have had their notice. */}}
      {{- include "rlplacement.notTheController" . | nindent 6 }}
  {{- end }}
  {{- if .Values.annotatedPlacements.enabled }}
  - name: annotations.rlplacement.io
    {{- include "rlplacement.webhook" (list $ "/validate-annotations") | nindent 4 }}
    rules:
      - {apiGroups: [ray.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [rayclusters, rayjobs], scope: Namespaced}
    # No write waits for the webhook, or can be refused by it, unless it adds or changes the annotation.
    matchConditions:
      - name: annotation-written
        expression: >-
          has(object.metadata.annotations) && 'rlplacement.io/placement' in object.metadata.annotations &&
          !(oldObject != null && has(oldObject.metadata.annotations) &&
          'rlplacement.io/placement' in oldObject.metadata.annotations &&
          oldObject.metadata.annotations['rlplacement.io/placement'] == object.metadata.annotations['rlplacement.io/placement'])
  {{- end }}
