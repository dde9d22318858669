rule_files: [../../deploy/helm/rulebound/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'rulebound_runs_total{deployment="d",rule="r",reason="OK"}', values: 1+1x60}
      - {series: 'rulebound_runs_total{deployment="d",rule="r",reason="ROWS_FAILED"}', values: _x4 1x34 2x20}
      - {series: 'rulebound_runs_total{deployment="d",rule="r",reason="COMMIT_UNKNOWN"}', values: _x4 1x55}
      - {series: 'rulebound_refusals_total{reason="UNTRUSTED_DOCUMENT"}', values: _x4 1x55}
      - {series: 'rulebound_refusals_total{reason="NOT_PUBLISHED"}', values: 1+1x60}
      - {series: 'rulebound_rows_total{deployment="d",rule="r",outcome="inserted"}', values: 0+100x60}
      - {series: 'rulebound_rows_total{deployment="d",rule="r",outcome="rejected"}', values: 0+1x30 30+50x30}
      - {series: 'rulebound_calls_total{method="Runner/Dispatch",reason="STORE_UNAVAILABLE"}', values: 0x30 0+1x30}
      - {series: 'rulebound_free_run_slots{datasource="shop",pod="a"}', values: 0x60}
      - {series: 'rulebound_free_run_slots{datasource="shop",pod="b"}', values: 3x30 0x30}
    alert_rule_test:
      - alertname: RuleboundRunFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: d, rule: r, reason: ROWS_FAILED}
            exp_annotations: {summary: "d/r failed with ROWS_FAILED"}
      - alertname: RuleboundRunFailed
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: d, rule: r, reason: ROWS_FAILED}
            exp_annotations: {summary: "d/r failed with ROWS_FAILED"}
      - alertname: RuleboundCommitUnknown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, deployment: d, rule: r}
            exp_annotations: {summary: "d/r may or may not have committed: repeat its request id"}
      - alertname: RuleboundDocumentUntrusted
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, reason: UNTRUSTED_DOCUMENT}
            exp_annotations: {summary: "A dispatch was refused with UNTRUSTED_DOCUMENT: see the audit log"}
      - alertname: RuleboundManyRowsRejected
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, deployment: d, rule: r}
            exp_annotations: {summary: "d/r rejects more than 5% of its rows"}
      - alertname: RuleboundDependencyUnavailable
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: critical, reason: STORE_UNAVAILABLE}
            exp_annotations: {summary: "Calls keep failing with STORE_UNAVAILABLE"}
      - alertname: RuleboundDatasourceFull
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, datasource: shop}
            exp_annotations: {summary: "No runner has room for another run on shop"}
      - {alertname: RuleboundRunFailed, eval_time: 28m, exp_alerts: []}
      - {alertname: RuleboundCommitUnknown, eval_time: 28m, exp_alerts: []}
      - {alertname: RuleboundDocumentUntrusted, eval_time: 28m, exp_alerts: []}
      - {alertname: RuleboundManyRowsRejected, eval_time: 28m, exp_alerts: []}
      - {alertname: RuleboundDependencyUnavailable, eval_time: 28m, exp_alerts: []}
      - {alertname: RuleboundDatasourceFull, eval_time: 28m, exp_alerts: []}
