{{- if .Values.telemetry.prometheusOperator }}
{{- $it := dict "root" $ "service" "monitoring" }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "rulebound.metadata" $it | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rulebound
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  podMetricsEndpoints:
    - port: monitor
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "rulebound.metadata" $it | nindent 2 }}
spec:
  {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
