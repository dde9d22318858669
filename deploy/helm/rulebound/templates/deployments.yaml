{{- range $service := list "compiler" "runner" }}
{{- $it := dict "root" $ "service" $service }}
{{- $own := get $.Values $service }}
{{- $config := include "rulebound.config" $it }}
{{- $secrets := include "rulebound.secrets" $it | fromYaml }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rulebound.metadata" $it | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rulebound.metadata" $it | nindent 2 }}
data:
  rulebound.toml: |
    {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rulebound.metadata" $it | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "rulebound.selector" $it | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rulebound.selector" $it | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/config" (sha256sum $config)) $own.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "rulebound.name" $it }}
      enableServiceLinks: false
      # The pause before SIGTERM, the drain, and a commit that began at its very end.
      terminationGracePeriodSeconds: {{ add 5 $own.drainSeconds 55 }}
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      nodeSelector: {{ toJson $own.nodeSelector }}
      tolerations: {{ toJson $own.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "rulebound.selector" $it | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: {{ $service }}
          image: {{ printf "%s:%s" $.Values.image.repository (toString (default $.Chart.AppVersion $.Values.image.tag)) | quote }}
          command: [rulebound-{{ $service }}, --config, /etc/rulebound/config/rulebound.toml]
          env:
            - {name: RULEBOUND_LOG, value: {{ quote $.Values.telemetry.logLevel }}}
            {{- with $.Values.telemetry.otlpEndpoint }}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: {{ include "rulebound.port" $it }}}
            - {name: monitor, containerPort: 9464}
          startupProbe: {grpc: {port: 9464}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 9464}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 9464}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          lifecycle:
            # Time for every node to stop sending connections here.
            preStop: {sleep: {seconds: 5}}
          resources: {{ include "rulebound.resources" $it }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Whole directories, as a kubelet does not update a file that is mounted alone.
          volumeMounts:
            - {name: config, mountPath: /etc/rulebound/config, readOnly: true}
            {{- if eq $service "runner" }}
            - {name: spill, mountPath: /var/spill}
            {{- end }}
            {{- range $index, $directory := keys $secrets | sortAlpha }}
            - {name: secret-{{ $index }}, mountPath: {{ printf "/etc/rulebound/%s" $directory | quote }}, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "rulebound.name" $it }}}
        {{- if eq $service "runner" }}
        - {{ merge (dict "name" "spill") (default (dict "emptyDir" dict) $own.spillVolume) | toJson }}
        {{- end }}
        {{- range $index, $directory := keys $secrets | sortAlpha }}
        - name: secret-{{ $index }}
          secret:
            secretName: {{ get $secrets $directory | quote }}
            defaultMode: 288
            {{- if hasPrefix "ca/" $directory }}
            # The Secret of a CA may also hold its private key.
            items: [{key: ca.crt, path: ca.crt}]
            {{- end }}
        {{- end }}
{{- end }}
