# From a shop's MySQL into a PostgreSQL warehouse. Revenue is published only if the orders pass their checks.
# The two loads are upserts, which never delete: an order that is later deleted or quarantined keeps its last loaded row,
# and still counts as revenue. Use the `replace` strategy if the shop deletes rows.
flow: warehouse
datasets:
  app_customers:
    columns: {id: bigint, email: text, country: text}
  app_orders:
    columns: {id: bigint, customer_id: bigint, total: text, placed_at: timestamptz}
  customers:
    key: [id]
    columns: {id: bigint, email_hash: text, country: varchar(2) not null}
  orders:
    key: [id]
    columns: {id: bigint, customer_id: bigint, country: varchar(2), total: "decimal(10,2)", placed_at: timestamptz}
  daily_revenue:
    key: [day, country]
    columns: {day: date, country: varchar(2), orders: bigint, revenue: "decimal(14,2)"}
  customer_value:
    key: [customer_id]
    columns: {customer_id: bigint, spent: "decimal(14,2)", last_order_at: timestamptz}
rules:
  load_customers:
    from: app_customers
    into: customers
    steps:
      - normalize_text: {column: email, trim: true, case: lower}
      - mask: {column: email, method: hash}
      - derive: {email_hash: email, country: upper(trim(country))}
      - fill_null: {column: country, value: ZZ}
  load_orders:
    from: app_orders
    into: orders
    on_misfit: quarantine
    steps:
      - cast: {column: total, to: "decimal(10,2)", thousands: ","}
        on_failure: quarantine
      - lookup: {dataset: customers, match: {customer_id: id}, take: {country: country}}
        on_failure: quarantine
  orders_are_sound:
    from: orders
    checks:
      - row_count: {}
      - assert: total >= 0
  sum_by_day:
    from: orders
    into: daily_revenue
    write: replace
    steps:
      - derive: {day: cast(placed_at as date)}
      - aggregate: {by: [day, country], measures: {orders: count(*), revenue: sum(total)}}
      - cast: {column: revenue, to: "decimal(14,2)"}
  sum_by_customer:
    from: orders
    into: customer_value
    write: replace
    steps:
      - aggregate: {by: [customer_id], measures: {spent: sum(total), last_order_at: max(placed_at)}}
      - cast: {column: spent, to: "decimal(14,2)"}
