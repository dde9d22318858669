{{- range $service := list "compiler" "runner" }}
{{- $it := dict "root" $ "service" $service }}
{{- /* The headless one gives each replica's address, to a client that balances its calls itself. */}}
{{- range $suffix := list "" "-replicas" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rulebound.metadata" (merge (dict "suffix" $suffix) $it) | nindent 2 }}
spec:
  {{- if $suffix }}
  clusterIP: None
  {{- end }}
  selector:
    {{- include "rulebound.selector" $it | nindent 4 }}
  ports:
    - name: grpc
      port: {{ include "rulebound.port" $it }}
      targetPort: grpc
      appProtocol: {{ ternary "grpc" "tls" $.Values.tls.providedByMesh }}
{{- end }}
{{- end }}
