flow: checks
datasets:
  orders: {columns: {id: integer, customer: integer, amount: "decimal(9,2)", at: timestamp}}
  customers: {columns: {id: bigint}}
rules:
  quality:
    from: orders
    checks:
      - row_count: {}
      - not_null: [id, customer]
      - {assert: amount > 0, when: customer <> 0}
      - unique: id
      - references: {dataset: customers, match: {customer: id}}
      - {freshness: at, warn: {above: 2h}}
      - {measure: sum(amount), fail: {below: 0}}
