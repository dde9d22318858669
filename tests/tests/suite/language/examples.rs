//! The customers example behaves as its comments describe.

use rulebound_tests::harness::{CUSTOMERS_FLOW, for_each_dialect};

#[tokio::test]
async fn a_customer_whose_latest_row_is_deleted_or_invalid_is_not_loaded() {
    const SOURCE: &str = "customer_id,name,email,phone,country,amount,status,updated_at
1,A,a@x.org,1,US,1,active,2026-01-01
1,,,,,,deleted,2026-02-01
2,B,b@x.org,2,US,1,active,2026-01-01
2,B,b@x.org,2,US,N/A,active,2026-02-01
3,C,c@x.org,3,US,1,deleted,2026-01-01
3,C,c@x.org,3,US,1,active,2026-02-01
4,D,d@x.org,4,US,1,active,2026-01-01
5,E,e@x.org,5,US,1,active,2026-01-01
6,F,f@x.org,6,US,1,active,2026-01-01";
    const IDS: &str = "SELECT customer_id FROM clean.customers ORDER BY customer_id";
    for_each_dialect(async |env| {
        env.load_csv("raw.raw_customers", SOURCE).await;
        env.publish_flow(CUSTOMERS_FLOW).await;
        env.run_flow().await;
        assert_eq!(env.execute_sql(IDS).await, ["3", "4", "5", "6"]);

        env.execute_sql(
            "INSERT INTO raw.raw_customers (customer_id, status, updated_at) VALUES ('4', 'deleted', '2026-03-01')",
        )
        .await;
        env.run_flow().await;
        assert_eq!(env.execute_sql(IDS).await, ["3", "4", "5", "6"]);
        env.publish_flow(&CUSTOMERS_FLOW.replace("max_rejected", "write: replace\n    max_rejected")).await;
        env.run_flow().await;
        assert_eq!(env.execute_sql(IDS).await, ["3", "5", "6"]);
    })
    .await;
}
