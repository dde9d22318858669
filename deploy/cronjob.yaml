# Runs a deployment each night, beside a Helm release named `rulebound`.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: customers-prod
spec:
  schedule: "30 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 5
      podFailurePolicy:
        rules:
          # Only 4 and 75 are worth another try.
          - action: FailJob
            onExitCodes: {operator: In, values: [1, 2, 3]}
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: run
              image: rulebound:0.1.0
              # Every pod of one Job repeats its name, so the work is done once.
              command: [rulebound, run, customers_prod, --request-id, $(JOB), --json]
              env:
                - name: JOB
                  valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
                - {name: RULEBOUND_RUNNER, value: "https://rulebound-runner:7412"}
                - {name: RULEBOUND_CA_FILE, value: /etc/rulebound/ca/ca.crt}
                - name: RULEBOUND_TOKEN
                  valueFrom: {secretKeyRef: {name: rulebound-operator, key: token}}
              volumeMounts:
                - {name: ca, mountPath: /etc/rulebound/ca, readOnly: true}
              resources:
                requests: {cpu: 10m, memory: 32Mi}
                limits: {memory: 128Mi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
          volumes:
            - name: ca
              secret:
                secretName: rulebound-tls
                items: [{key: ca.crt, path: ca.crt}]
