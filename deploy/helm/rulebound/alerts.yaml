# A series starts at its first event, which `increase` alone would miss.
groups:
  - name: rulebound
    rules:
      - alert: RuleboundRunFailed
        expr: |
          sum by (deployment, rule, reason) (
            increase(rulebound_runs_total{reason!~"OK|CANCELLED|COMMIT_UNKNOWN"}[15m]) > 0
            or rulebound_runs_total{reason!~"OK|CANCELLED|COMMIT_UNKNOWN"} unless rulebound_runs_total{reason!~"OK|CANCELLED|COMMIT_UNKNOWN"} offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}/{{ $labels.rule }} failed with {{ $labels.reason }}"
      - alert: RuleboundCommitUnknown
        expr: |
          sum by (deployment, rule) (
            increase(rulebound_runs_total{reason="COMMIT_UNKNOWN"}[15m]) > 0
            or rulebound_runs_total{reason="COMMIT_UNKNOWN"} unless rulebound_runs_total{reason="COMMIT_UNKNOWN"} offset 15m
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }}/{{ $labels.rule }} may or may not have committed: repeat its request id"
      - alert: RuleboundDocumentUntrusted
        expr: |
          sum by (reason) (
            increase(rulebound_refusals_total{reason=~"UNTRUSTED_DOCUMENT|ATTESTATION_MISMATCH|SQL_REFUSED|STALE_PUBLICATION|WRONG_DATASOURCE"}[15m]) > 0
            or rulebound_refusals_total{reason=~"UNTRUSTED_DOCUMENT|ATTESTATION_MISMATCH|SQL_REFUSED|STALE_PUBLICATION|WRONG_DATASOURCE"} unless rulebound_refusals_total{reason=~"UNTRUSTED_DOCUMENT|ATTESTATION_MISMATCH|SQL_REFUSED|STALE_PUBLICATION|WRONG_DATASOURCE"} offset 15m
          )
        labels: {severity: critical}
        annotations:
          summary: "A dispatch was refused with {{ $labels.reason }}: see the audit log"
      - alert: RuleboundManyRowsRejected
        expr: |
          sum by (deployment, rule) (increase(rulebound_rows_total{outcome="rejected"}[1h]))
            / sum by (deployment, rule) (increase(rulebound_rows_total[1h])) > 0.05
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}/{{ $labels.rule }} rejects more than 5% of its rows"
      - alert: RuleboundDependencyUnavailable
        expr: sum by (reason) (rate(rulebound_calls_total{reason=~"STORE_UNAVAILABLE|DATASOURCE_UNAVAILABLE"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Calls keep failing with {{ $labels.reason }}"
      - alert: RuleboundDatasourceFull
        expr: max by (datasource) (rulebound_free_run_slots) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No runner has room for another run on {{ $labels.datasource }}"
