{{/* Each takes a dict of `root` and `service`. */}}

{{- define "rulebound.name" -}}
{{ printf "%s-%s" (.root.Release.Name | trunc 45 | trimSuffix "-") .service }}
{{- end }}

{{- define "rulebound.port" -}}
{{ ternary 7411 7412 (eq .service "compiler") }}
{{- end }}

{{- define "rulebound.selector" -}}
app.kubernetes.io/name: rulebound
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .service }}
{{- end }}

{{- define "rulebound.metadata" -}}
name: {{ include "rulebound.name" . }}{{ .suffix }}
labels:
  {{- include "rulebound.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{- define "rulebound.resources" -}}
{{- $own := get .root.Values .service -}}
{{- $resources := deepCopy (default dict $own.resources) -}}
{{- if eq .service "runner" -}}
{{- $peak := printf "%dMi" (max (div (mul $own.memoryLimitMb 3) 2) (add $own.memoryLimitMb 256)) -}}
{{- $limit := dig "limits" "memory" $peak $resources -}}
{{- $resources = merge $resources (dict "requests" (dict "memory" $limit) "limits" (dict "memory" $limit)) -}}
{{- end -}}
{{ toJson $resources }}
{{- end }}

{{/* The Secrets that a service may see, by the directory that each is mounted in. */}}
{{- define "rulebound.secrets" -}}
{{- $values := .root.Values -}}
key: {{ (get $values .service).signingKeySecret | quote }}
store: {{ $values.store.secretName | quote }}
{{- with $values.store.caSecretName }}
ca/store: {{ quote . }}
{{- end }}
{{- if not $values.tls.providedByMesh }}
tls: {{ $values.tls.secretName | quote }}
{{- end }}
{{- if eq .service "runner" }}
{{- with $values.runner.maskingSecret }}
masking: {{ quote . }}
{{- end }}
{{- with $values.runner.lineage.secretName }}
lineage: {{ quote . }}
{{- end }}
{{- range $name, $datasource := $values.runner.datasources }}
datasources/{{ $name }}: {{ required "a datasource needs a secretName" $datasource.secretName | quote }}
{{- with $datasource.caSecretName }}
ca/datasources/{{ $name }}: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
