# For the seeds of https://github.com/dbt-labs/jaffle-shop-classic, loaded as text.
# One row for each order that has a payment.
flow: jaffle_orders
datasets:
  raw_payments:
    columns: {order_id: text, payment_method: text, amount: text}
  raw_orders:
    columns: {id: text, user_id: text, order_date: text, status: text}
  raw_customers:
    columns: {id: text, first_name: text}
  jaffle_orders:
    key: [order_id]
    columns:
      order_id: integer not null
      customer_id: integer not null
      order_date: date not null
      status: text not null
      credit_card_amount: decimal(10,2) not null
      coupon_amount: decimal(10,2) not null
      bank_transfer_amount: decimal(10,2) not null
      gift_card_amount: decimal(10,2) not null
      amount: decimal(10,2) not null
      customer_name_masked: text not null
rules:
  orders:
    from: raw_payments
    into: jaffle_orders
    steps:
      - cast: {columns: [order_id, amount], to: integer}
      - derive: {dollars: amount * 0.01}
      - assert: payment_method in ('credit_card', 'coupon', 'bank_transfer', 'gift_card')
      - aggregate:
          by: [order_id]
          measures:
            credit_card_amount: sum(case payment_method when 'credit_card' then dollars else 0 end)
            coupon_amount: sum(case payment_method when 'coupon' then dollars else 0 end)
            bank_transfer_amount: sum(case payment_method when 'bank_transfer' then dollars else 0 end)
            gift_card_amount: sum(case payment_method when 'gift_card' then dollars else 0 end)
            amount: sum(dollars)
      - cast:
          columns: [credit_card_amount, coupon_amount, bank_transfer_amount, gift_card_amount, amount]
          to: decimal(10,2)
      - lookup:
          dataset: raw_orders
          steps:
            - cast: {columns: [id, user_id], to: integer}
            - cast: {column: order_date, to: date}
          match: {order_id: id}
          take: {customer_id: user_id, order_date: order_date, status: status}
      - assert: status in ('placed', 'shipped', 'completed', 'return_pending', 'returned')
      - lookup:
          dataset: raw_customers
          steps:
            - cast: {column: id, to: integer}
          match: {customer_id: id}
          take: {customer_name_masked: first_name}
      - mask: {column: customer_name_masked, method: partial, keep_first: 1}
