deployment: customers_prod
flow: customers
datasets:
  raw_customers: {datasource: shop, relation: raw.customers}
  customers: {datasource: shop, relation: clean.customers}
quarantine: clean.quarantine
