flow: steps
datasets:
  raw_orders:
    columns: {id: text not null, customer: text, email: text, status: varchar(10), amount: text, day: date}
  people:
    columns: {code: text, name: text, region: text}
  orders:
    key: [id]
    columns: {id: bigint, name: varchar(20), email: text, status: text, amount: "decimal(9,2)", day: date}
  totals:
    key: [day]
    columns: {day: date, order_count: bigint, total: "decimal(21,2)", mean: "decimal(9,2)"}
rules:
  clean:
    from: raw_orders
    into: orders
    on_misfit: quarantine
    steps:
      - {cast: {column: id, to: bigint}, on_failure: reject}
      - deduplicate: {by: [id], order_by: [day desc]}
      - filter: status <> 'deleted'
      - fill_null: {column: status, value: new}
      - map_values: {column: status, values: {n: new, o: open}, default: other}
      - {cast: {column: amount, to: "decimal(9,2)"}, on_failure: quarantine, name: bad_amount}
      - {assert: amount >= 0, on_failure: warn}
      - lookup:
          dataset: people
          match: {customer: code}
          take: {name: name}
          steps:
            - filter: region = 'EU'
            - mask: {column: name, method: partial, keep_first: 1}
      - mask: {column: email, method: hash}
  summarize:
    from: orders
    into: totals
    steps:
      - aggregate: {by: [day], measures: {order_count: count(*), total: sum(amount), mean: "avg(amount, 2)"}}
