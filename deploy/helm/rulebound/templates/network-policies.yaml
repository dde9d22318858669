{{- if .Values.networkPolicy.enabled }}
{{- range $service := list "compiler" "runner" }}
{{- $it := dict "root" $ "service" $service }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rulebound.metadata" $it | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rulebound.selector" $it | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- /* A rule with no peers would admit everyone, so an empty list gives no rule. */}}
  ingress:
    {{- with $.Values.networkPolicy.callers }}
    - {from: {{ toJson . }}, ports: [{port: grpc}]}
    {{- end }}
    {{- with $.Values.networkPolicy.scrapers }}
    - {from: {{ toJson . }}, ports: [{port: monitor}]}
    {{- end }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range (get $.Values $service).egress }}
    - {{ toJson . }}
    {{- end }}
    {{- range compact (list $.Values.telemetry.otlpEndpoint (ternary $.Values.runner.lineage.url "" (eq $service "runner"))) }}
    {{- $url := urlParse . }}
    - ports: [{port: {{ regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (ternary 443 80 (eq $url.scheme "https")) }}}]
    {{- end }}
{{- end }}
{{- end }}
