{{- $part := list $ "webhook" -}}
apiVersion: v1
kind: Service
metadata: {{- include "rlplacement.metadata" $part | nindent 2 }}
spec:
  selector: {{- include "rlplacement.selector" $part | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
    - {name: metrics, port: 8080, targetPort: http}
