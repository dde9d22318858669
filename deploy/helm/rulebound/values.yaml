# The chart makes no Secret and no database. docs/deployment.md says what to prepare.

image:
  repository: rulebound
  tag: ""    # the chart's appVersion
  pullSecrets: []

# Public keys, as `rulebound keygen` prints them.
trust:
  compilerKeys: []
  runnerKeys: []

# As in the configuration: {name, token_sha256 or certificate_name, roles, datasources, row_values}.
callers: []

store:
  secretName: rulebound-store    # its `url` is postgres://...
  # A Secret whose `ca.crt` signed the server's certificate. Without it, the image's roots are trusted.
  # For a server without TLS, or behind a mesh, end the URL with `?sslmode=disable`.
  caSecretName: ""

tls:
  secretName: rulebound-tls    # `tls.crt` and `tls.key`, for the names of all four Services
  clientCertificates: false    # admit certificates that its `ca.crt` signed
  providedByMesh: false

telemetry:
  logLevel: info
  otlpEndpoint: ""    # such as http://collector.monitoring:4317
  prometheusOperator: false    # add a PodMonitor and the alerts

networkPolicy:
  enabled: true
  callers:    # who may reach the API
    - podSelector: {}
  scrapers: []    # who may read the metrics

compiler:
  signingKeySecret: rulebound-compiler    # its `signing.key` signs plans
  requireSecondPerson: true
  replicas: 2
  drainSeconds: 10
  maxUnavailable: 1
  autoscaling: {enabled: false, maxReplicas: 6, cpuPercent: 70}
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 1Gi}
  egress:    # beside DNS and the collector
    - ports: [{port: 5432}]
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

runner:
  signingKeySecret: rulebound-runner    # `signing.key`
  # Each names a Secret with a `url`, optionally a `caSecretName` as for the store, and any other key of a datasource:
  #   shop: {secretName: shop, caSecretName: shop-ca, writable: [clean], max_runs: 8}
  datasources: {}
  maskingSecret: ""    # a Secret with a `secret`
  retention: {}    # such as {runs: 90d}
  lineage:
    url: ""
    namespace: rulebound
    secretName: ""    # a Secret with an `api-key`
  replicas: 2
  drainSeconds: 300    # a run that takes longer is rolled back when its pod stops
  maxUnavailable: 1
  autoscaling: {enabled: false, maxReplicas: 6, cpuPercent: 70}
  memoryLimitMb: 1024    # for the rows of all runs together; past it they spill
  # A volume source for spilled rows, which are not masked. By default an `emptyDir`, on the node's disk.
  spillVolume: {}
  # Unless set here, the memory request and limit are 1.5 times `memoryLimitMb`, and at least 256Mi above it.
  resources:
    requests: {cpu: 500m}
  egress:    # beside DNS, the collector and the lineage endpoint
    - ports: [{port: 5432}, {port: 3306}]
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
