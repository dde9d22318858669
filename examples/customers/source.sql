-- For psql, in this directory.
CREATE SCHEMA raw;
CREATE TABLE raw.customers (
    customer_id text, name text, email text, phone text, country text, amount text, status text, updated_at timestamp
);
\copy raw.customers FROM 'customers.csv' CSV HEADER
