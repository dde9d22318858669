//! Configuration files and database URLs. No test connects to a host.

use std::path::Path;

use rulebound_connection::{ConnectOptions, ConnectionSettings};

#[test]
fn the_sample_configurations_load() {
    for (sample, datasources) in [("examples/customers/rulebound.toml", 1), ("examples/warehouse/rulebound.toml", 2)] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(sample);
        assert_eq!(rulebound_service::config::Config::load(Some(&path)).unwrap().datasources.len(), datasources);
    }
}

#[test]
fn the_default_mode_is_full_verification_except_on_loopback() {
    for (url, expected_mode) in [
        ("postgres://localhost/db", "Prefer"),
        ("postgres://127.8.0.1/db", "Prefer"),
        ("postgres://[::1]/db", "Prefer"),
        ("postgres://%2Frun%2Fpostgresql/db", "Disable"),
        ("postgres://192.0.2.1/db", "VerifyFull"),
        ("postgresql://[2001:db8::1]/db", "VerifyFull"),
        ("postgres://localhost.example.com/db", "VerifyFull"),
        ("postgres://localhost/db?host=db.example.com", "VerifyFull"),
        ("postgres://localhost/db?hostaddr=192.0.2.1", "VerifyFull"),
        ("mysql://localhost", "Preferred"),
        ("mysql://db.example.com?socket=/run/mysqld.sock", "Preferred"),
        ("mysql://127.0.0.1.example.com", "VerifyIdentity"),
        ("mysql://192.0.2.1?tls-sni-servername=localhost", "VerifyIdentity"),
    ] {
        let actual_mode = match ConnectionSettings::parse("store", url, None, Path::new("")).unwrap().options {
            ConnectOptions::Postgres(options) => format!("{:?}", options.get_ssl_mode()),
            ConnectOptions::Mysql(options) => format!("{:?}", options.get_ssl_mode()),
        };
        assert_eq!(actual_mode, expected_mode, "{url}");
    }
}
