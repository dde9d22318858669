{{/* JSON's strings, numbers and lists are TOML too, and `toToml` would write whole numbers with a point. */}}
{{- define "rulebound.entries" -}}
{{- range $key, $value := . }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{- define "rulebound.config" -}}
{{- $values := .root.Values -}}
[{{ .service }}]
listen = "0.0.0.0:{{ include "rulebound.port" . }}"
monitor_listen = "0.0.0.0:9464"
signing_key_file = "../key/signing.key"
drain = "{{ int (get $values .service).drainSeconds }}s"
{{- if eq .service "runner" }}
memory_limit_mb = {{ int $values.runner.memoryLimitMb }}
spill_directory = "/var/spill"
{{- end }}

[store]
url_file = "../store/url"
{{- if $values.store.caSecretName }}
ca_file = "../ca/store/ca.crt"
{{- end }}

[trust]
compiler_keys = {{ toJson $values.trust.compilerKeys }}
runner_keys = {{ toJson $values.trust.runnerKeys }}

[tls]
{{- if $values.tls.providedByMesh }}
provided_by_mesh = true
{{- else }}
cert_file = "../tls/tls.crt"
key_file = "../tls/tls.key"
{{- if $values.tls.clientCertificates }}
client_ca_file = "../tls/ca.crt"
{{- end }}
{{- end }}
{{- range $values.callers }}

[[callers]]
{{- include "rulebound.entries" . }}
{{- end }}
{{- if eq .service "compiler" }}

[publishing]
require_second_person = {{ $values.compiler.requireSecondPerson }}
{{- else }}

[retention]
{{- include "rulebound.entries" $values.runner.retention }}
{{- if $values.runner.maskingSecret }}

[masking]
secret_file = "../masking/secret"
{{- end }}
{{- with $values.runner.lineage }}
{{- if .url }}

[lineage]
{{- include "rulebound.entries" (pick . "url" "namespace") }}
{{- if .secretName }}
api_key_file = "../lineage/api-key"
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $datasource := $values.runner.datasources }}

[datasources.{{ toJson $name }}]
url_file = {{ printf "../datasources/%s/url" $name | toJson }}
{{- if $datasource.caSecretName }}
ca_file = {{ printf "../ca/datasources/%s/ca.crt" $name | toJson }}
{{- end }}
{{- include "rulebound.entries" (omit $datasource "secretName" "caSecretName") }}
{{- end }}
{{- end }}
{{- end }}
