flow: transfers
datasets:
  remote_orders: {columns: {id: integer, note: varchar(20), is_paid: boolean, amount: "decimal(9,2)", day: date}}
  orders: {key: [id], columns: {id: integer, note: text, is_paid: boolean, amount: "decimal(9,2)", day: date}}
rules:
  import: {from: remote_orders, into: orders, on_misfit: quarantine}
