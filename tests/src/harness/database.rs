//! A test's direct database connection, which formats values identically for both engines.

use rulebound_core::Dialect;
use sqlx::{AssertSqlSafe, Column, Connection, MySqlConnection, PgConnection, Row, TypeInfo};

pub fn get_server_url(dialect: Dialect) -> String {
    let name = format!("RULEBOUND_{}_URL", dialect.as_str().to_uppercase());
    std::env::var(&name).unwrap_or_else(|_| panic!("{name} is not set: run this through a script in scripts/"))
}

pub enum Database {
    Postgres(PgConnection),
    Mysql(MySqlConnection),
}

macro_rules! fetch_formatted {
    ($sql:expr, $connection:expr) => {
        sqlx::raw_sql(AssertSqlSafe($sql)).fetch_all($connection).await.map(|rows| {
            rows.iter()
                .map(|row| {
                    row.columns()
                        .iter()
                        .map(|column| format_cell(row.get_unchecked(column.ordinal()), column.type_info().name()))
                        .collect()
                })
                .collect()
        })
    };
}

impl Database {
    /// On MySQL, enables double-quoted identifiers, literal backslashes and zero dates.
    pub async fn connect(url: &str) -> Self {
        if url.starts_with("postgres") {
            return Self::Postgres(PgConnection::connect(url).await.unwrap());
        }
        let mut database = Self::Mysql(MySqlConnection::connect(url).await.unwrap());
        let mode = "ANSI_QUOTES,PIPES_AS_CONCAT,NO_BACKSLASH_ESCAPES,STRICT_ALL_TABLES,ALLOW_INVALID_DATES";
        database
            .fetch_cells(&format!("SET NAMES utf8mb4 COLLATE utf8mb4_0900_bin, sql_mode = '{mode}'"))
            .await
            .unwrap();
        database
    }

    pub async fn fetch_cells(&mut self, sql: &str) -> sqlx::Result<Vec<Vec<Option<String>>>> {
        match self {
            Self::Postgres(connection) => fetch_formatted!(sql, &mut *connection),
            Self::Mysql(connection) => fetch_formatted!(sql, &mut *connection),
        }
    }

    /// Formats each row as `a|b|NULL`.
    pub async fn fetch_rows(&mut self, sql: &str) -> Vec<String> {
        let rows = self
            .fetch_cells(sql)
            .await
            .unwrap_or_else(|error| panic!("{error}\n{}", sql.chars().take(2_000).collect::<String>()));
        rows.into_iter()
            .map(|row| row.into_iter().map(|cell| cell.unwrap_or("NULL".into())).collect::<Vec<_>>().join("|"))
            .collect()
    }
}

fn format_cell(value: Option<String>, ty: &str) -> Option<String> {
    let value = value?;
    Some(match ty {
        "BOOL" | "BOOLEAN" => (value == "t" || value == "1").to_string(),
        "FLOAT8" | "DOUBLE" => format!("{:e}", value.parse::<f64>().unwrap()),
        "TIME" | "DATETIME" | "TIMESTAMP" if value.contains('.') => {
            value.trim_end_matches('0').trim_end_matches('.').into()
        }
        "TIMESTAMPTZ" => value.trim_end_matches("+00").into(),
        _ => value,
    })
}
