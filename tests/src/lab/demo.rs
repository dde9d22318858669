//! The example flow, from a dirty table to a clean one, through both services.

use crate::harness::{CUSTOMERS_CSV, CUSTOMERS_FLOW, TestEnvironment};

async fn print_table(env: &mut TestEnvironment, title: &str, sql: &str) {
    println!("\n{title}");
    let rows = env.execute_sql(sql).await;
    let cells: Vec<Vec<&str>> = rows.iter().map(|row| row.split('|').collect()).collect();
    for row in &cells {
        let get_width = |column: usize| cells.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        println!(
            "  {}",
            row.iter()
                .enumerate()
                .map(|(column, cell)| format!("{cell:0$}", get_width(column)))
                .collect::<Vec<_>>()
                .join(" | ")
        );
    }
}

pub async fn run_demo(env: &mut TestEnvironment) {
    env.load_csv("raw.raw_customers", CUSTOMERS_CSV).await;
    env.write_source_files(CUSTOMERS_FLOW);
    let services = env.start_services().await;
    print_table(env, "The source:", "SELECT * FROM raw.raw_customers").await;
    for command in ["apply flow.yaml deployment.yaml --create-tables --publish", "run d", "quarantine d"] {
        print!("\n$ rulebound {command}\n{}", env.run_remote_cli(&services, command).await.expect_success());
    }
    print_table(env, "The target:", "SELECT * FROM clean.customers ORDER BY customer_id").await;
}
