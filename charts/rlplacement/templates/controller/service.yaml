{{- $part := list $ "controller" -}}
# For metrics only.
apiVersion: v1
kind: Service
metadata: {{- include "rlplacement.metadata" $part | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "rlplacement.selector" $part | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: http}
