flow: customers
datasets:
  raw_customers:
    columns: {customer_id: text, name: text, email: text, phone: text, country: text,
              amount: text, status: text, updated_at: timestamp}
  customers:
    key: [customer_id]
    columns: {customer_id: bigint not null, name: varchar(100), email: varchar(100), phone: varchar(32),
              country: varchar(32), amount: "decimal(12,2)", is_big: boolean, updated_at: timestamp}
rules:
  clean_customers:
    from: raw_customers
    into: customers
    # The default strategy, `upsert`, never deletes: a customer who is deleted after being loaded stays in the target.
    # The `replace` strategy removes such customers.
    max_rejected: 33%
    steps:
      # Deduplicate first. Otherwise an older row would win when the latest is deleted or invalid.
      - cast: {column: customer_id, to: bigint}
      - deduplicate: {by: [customer_id], order_by: [updated_at desc]}
      - filter: status <> 'deleted'
      - normalize_text: {columns: [name, email], trim: true}
      - regex_replace: {column: phone, pattern: "[^0-9]", with: ""}
      - fill_null: {column: country, value: ZZ}
      - map_values: {column: country, values: {usa: US, U.S.: US, Germany: DE}}
      - cast: {column: amount, to: "decimal(12,2)"}
        on_failure: quarantine
        name: bad_amount
      - derive: {is_big: amount >= 5000}
      - assert: matches(email, '^[^@ ]+@[^@ ]+$') and amount >= 0
        on_failure: reject
tests:
  the latest row of a customer wins:
    given:
      raw_customers:
        - {customer_id: 1, email: a@x.org, amount: 10, status: active, updated_at: 2026-01-01}
        - {customer_id: 1, email: a@x.org, amount: 5000, status: active, updated_at: 2026-02-01}
        - {customer_id: 2, email: b@x.org, amount: N/A, status: active}
        - {customer_id: 3, email: c@x.org, amount: 10, status: active, updated_at: 2026-01-01}
        - {customer_id: 3, status: deleted, updated_at: 2026-02-01}
    expect:
      - {customer_id: 1, country: ZZ, amount: 5000.00, is_big: true}
    reasons: {bad_amount: 1}
