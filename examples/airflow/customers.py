"""Runs the deployment of examples/customers each night."""

from datetime import datetime, timedelta

from airflow.sdk import DAG

from rulebound.airflow import RunRule

with DAG("customers", schedule="@daily", start_date=datetime(2026, 1, 1)) as dag:
    RunRule(
        task_id="clean_customers",
        deployment="customers_prod",
        rule="clean_customers",
        retries=3,
        retry_delay=timedelta(minutes=5),
    )
