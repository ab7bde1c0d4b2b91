{{- $part := list $ "webhook" -}}
{{- $name := include "rlplacement.partName" $part -}}
{{- $issuer := .Values.webhook.certManager.issuerRef -}}
{{- if not .Values.webhook.certManager.enabled -}}
# The webhook fills it. With no `data` here, an upgrade leaves the contents alone.
apiVersion: v1
kind: Secret
metadata: {{- include "rlplacement.metadata" $part | nindent 2 }}
type: Opaque
{{- else -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "rlplacement.metadata" $part | nindent 2 }}
spec:
  secretName: {{ $name }}-tls
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  issuerRef: {{ $issuer | default (dict "name" $name) | toJson }}
{{- if not $issuer }}
---
# This authority is long-lived, so that the API server's trust need not change when the certificate is renewed.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "rlplacement.metadata" $part | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "rlplacement.metadata" (list $ "webhook-ca") | nindent 2 }}
spec:
  isCA: true
  commonName: {{ $name }}-ca
  secretName: {{ $name }}-ca
  duration: 87600h
  privateKey: {rotationPolicy: Never}
  issuerRef: {name: {{ $name }}-ca}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "rlplacement.metadata" (list $ "webhook-ca") | nindent 2 }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
