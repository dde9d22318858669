deployment: warehouse_prod
flow: warehouse
datasets:
  app_customers: {datasource: app, relation: shop.app_customers}
  app_orders: {datasource: app, relation: shop.app_orders}
  customers: {datasource: warehouse, relation: marts.customers}
  orders: {datasource: warehouse, relation: marts.orders}
  daily_revenue: {datasource: warehouse, relation: marts.daily_revenue}
  customer_value: {datasource: warehouse, relation: marts.customer_value}
quarantine: marts.quarantine
