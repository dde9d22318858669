//! TLS to datasources and to the store. The host names here are not loopback names, but all resolve to 127.0.0.1.

use std::process::Command;

use rulebound_connection::{ConnectOptions, ConnectionSettings, read_default_time_zone};
use rulebound_core::Dialect;
use rulebound_tests::harness::{Database, Output, Server, TestEnvironment, for_each_dialect, wait_until};

use super::tls::write_certificates;
use crate::assert_contains_all;

/// Its certificate is for `db.test`, from the CA in `trusted.pem`. `untrusted.pem` is another CA.
async fn start_tls_server(dialect: Dialect) -> (Server, TestEnvironment) {
    let mut server = Server::new(dialect.as_str()).await;
    let directory = server.get_directory().to_owned();
    write_certificates(&directory, "trusted", &["db.test", "client"]);
    write_certificates(&directory, "untrusted", &[]);
    let [certificate, key] = match dialect {
        Dialect::Postgres => {
            let mut database = Database::connect(&server.url).await;
            database.fetch_rows("ALTER SYSTEM SET ssl = on").await;
            database.fetch_rows("ALTER SYSTEM SET ssl_ca_file = 'ca.pem'").await;
            ["server.crt", "server.key"]
        }
        Dialect::Mysql => ["server-cert.pem", "server-key.pem"],
    };
    server.crash();
    for (source, target) in
        [("trusted-db.test.pem", certificate), ("trusted-db.test.key", key), ("trusted.pem", "ca.pem")]
    {
        let mut install = Command::new("install");
        install.args(["-m", "600", source, &format!("data/{target}")]).current_dir(&directory);
        assert!(install.status().unwrap().success());
    }
    if dialect == Dialect::Postgres {
        let rules = "hostssl all certified all scram-sha-256 clientcert=verify-ca\nhost all postgres all scram-sha-256\nlocal all all trust\n";
        std::fs::write(directory.join("data/pg_hba.conf"), rules).unwrap();
    }
    server.start().await;
    let mut env = TestEnvironment::new(dialect, &server.url).await;
    for name in ["trusted.pem", "untrusted.pem", "trusted-client.pem", "trusted-client.key"] {
        std::fs::copy(directory.join(name), env.resolve_path(name)).unwrap();
    }
    // Reading a view needs PostgreSQL's time zone, so the connection that reads it must work with the same options.
    env.execute_sql("CREATE VIEW raw.src AS SELECT 1 AS id").await;
    (server, env)
}

/// `env.url` as the URL of a remote host `db.test`. It ends in a query that more options can follow.
fn build_remote_url(env: &TestEnvironment) -> String {
    env.choose_by_dialect(
        format!("{}?hostaddr=127.0.0.1", env.url.replace("127.0.0.1", "db.test")),
        format!("{}?tls-sni-servername=db.test", env.url.replace("127.0.0.1", "127.1")),
    )
}

/// The configuration sections that can hold a URL of the dialect of `env`.
fn get_sections(env: &TestEnvironment) -> &'static [&'static str] {
    env.choose_by_dialect(&["datasources.shop", "store"], &["datasources.shop"])
}

/// Connects from another working directory than the configuration's.
async fn connect_with_cli(env: &TestEnvironment, section: &str, keys: &str, variables: &[(&str, &str)]) -> Output {
    std::fs::write(env.resolve_path("connect.toml"), format!("[{section}]\n{keys}\n")).unwrap();
    let arguments = if section == "store" { "runs".into() } else { env.expand_schemas("profile shop raw.src") };
    let mut command = env.build_cli_command(&format!("{arguments} --config ../connect.toml"));
    std::fs::create_dir_all(env.resolve_path("subdirectory")).unwrap();
    command
        .current_dir(env.resolve_path("subdirectory"))
        .env("HOME", env.resolve_path(""))
        .envs(variables.iter().copied());
    Output::capture(command).await
}

/// A URL, environment variables, the expected exit code, and a part of the expected error.
type TestCase<'a> = (String, &'a [(&'a str, &'a str)], i32, &'a str);

async fn assert_outcomes(env: &TestEnvironment, cases: &[TestCase<'_>]) {
    for section in get_sections(env) {
        for (url, variables, expected_code, expected_error) in cases {
            let output = connect_with_cli(env, section, &format!("url = \"{url}\""), variables).await;
            let is_expected = output.code == *expected_code && output.stderr.contains(expected_error);
            assert!(is_expected, "{section} {url} {variables:?}: {output:?}");
        }
    }
}

async fn assert_ca_file_and_client_certificate_apply(env: &mut TestEnvironment) {
    let remote = build_remote_url(env);
    for section in get_sections(env) {
        for (ca_file, expected_code) in [("trusted.pem", 0), ("untrusted.pem", 75)] {
            let output =
                connect_with_cli(env, section, &format!("url = \"{remote}\"\nca_file = \"{ca_file}\""), &[]).await;
            assert_eq!(output.code, expected_code, "{section} {ca_file}: {output:?}");
        }
    }
    env.execute_sql(env.choose_by_dialect(
        "CREATE USER certified SUPERUSER PASSWORD 'pw'",
        "CREATE USER certified IDENTIFIED BY 'pw' REQUIRE X509; GRANT ALL ON *.* TO certified",
    ))
    .await;
    let url = format!("{}://certified:pw@{}&ssl-ca=trusted.pem", env.dialect, remote.split_once('@').unwrap().1);
    for section in get_sections(env) {
        let rejection_code = if *section == "store" { 75 } else { 2 };
        for (options, expected_code) in
            [("", rejection_code), ("&sslcert=trusted-client.pem&sslkey=trusted-client.key", 0)]
        {
            let output = connect_with_cli(env, section, &format!("url = \"{url}{options}\""), &[]).await;
            assert_eq!(output.code, expected_code, "{section} {options}: {output:?}");
        }
    }
}

/// Replaces the CA file, then the URL file, under a running service.
async fn assert_rotation_applies_the_same_rules(env: &TestEnvironment) {
    let remote = build_remote_url(env);
    let replace_file = |name: &str, content: &[u8]| {
        std::fs::write(env.resolve_path("staged"), content).unwrap();
        std::fs::rename(env.resolve_path("staged"), env.resolve_path(name)).unwrap();
    };
    replace_file("url", format!("{remote}&ssl-ca=rotated.pem").as_bytes());
    replace_file("rotated.pem", &std::fs::read(env.resolve_path("untrusted.pem")).unwrap());
    let mut command = env.build_service_command("runner");
    command.env("RULEBOUND__DATASOURCES__SHOP__URL_FILE", "url");
    let mut runner = env.spawn_process(command);
    let profile =
        env.expand_schemas(&format!("profile shop raw.src --token admin --runner {}", runner.wait_for_address().await));
    assert_contains_all(env.run_cli(&profile).await.stderr, &["invalid peer certificate"]);

    replace_file("url", format!("{remote}&ssl_mode=disable").as_bytes());
    wait_until("the URL is rejected", async || runner.read_log().contains("option `ssl_mode` is not supported")).await;
    replace_file("url", remote.as_bytes());
    wait_until("the URL is applied", async || runner.read_log().matches("a secret was rotated").count() == 1).await;
    assert_contains_all(env.run_cli(&profile).await.stderr, &["invalid peer certificate"]);

    replace_file("url", format!("{remote}&ssl-ca=rotated.pem").as_bytes());
    wait_until("the URL is applied", async || runner.read_log().matches("a secret was rotated").count() == 2).await;
    replace_file("rotated.pem", &std::fs::read(env.resolve_path("trusted.pem")).unwrap());
    wait_until("the CA is applied", async || runner.read_log().matches("a secret was rotated").count() == 3).await;
    env.run_cli(&profile).await.expect_success();
}

const TRUSTED_SYSTEM_ROOTS: (&str, &str) = ("SSL_CERT_FILE", "../trusted.pem");
const BAD_CERTIFICATE: &str = "invalid peer certificate";

#[tokio::test]
async fn postgres_tls_options_apply_as_in_libpq() {
    let (server, mut env) = start_tls_server(Dialect::Postgres).await;
    let (local, remote) = (env.url.clone(), build_remote_url(&env));
    let socket = format!("{local}?host={}", server.get_directory().display());
    let cases: &[TestCase] = &[
        (remote.clone(), &[], 75, "Set `ca_file`"),
        (remote.clone(), &[TRUSTED_SYSTEM_ROOTS], 0, ""),
        (remote.replace("db.test", "other.test"), &[TRUSTED_SYSTEM_ROOTS], 75, "not valid for name"),
        (format!("{remote}&ssl=true"), &[], 75, BAD_CERTIFICATE),
        (format!("{remote}&sslmode=require"), &[], 0, ""),
        (format!("{remote}&sslmode=disable"), &[], 0, ""),
        (format!("{remote}&sslrootcert=trusted.pem"), &[], 0, ""),
        (format!("{remote}&sslrootcert=system"), &[TRUSTED_SYSTEM_ROOTS, ("PGSSLROOTCERT", "../untrusted.pem")], 0, ""),
        (format!("{remote}&sslrootcert=untrusted.pem"), &[TRUSTED_SYSTEM_ROOTS], 75, BAD_CERTIFICATE),
        (format!("{local}?sslmode=require&sslrootcert=trusted.pem"), &[], 0, ""),
        (format!("{local}?sslmode=require&sslrootcert=untrusted.pem"), &[], 75, BAD_CERTIFICATE),
        (format!("{local}?sslmode=verify-ca&sslrootcert=untrusted.pem"), &[TRUSTED_SYSTEM_ROOTS], 75, BAD_CERTIFICATE),
        (format!("{local}?sslmode=verify-full&sslrootcert=trusted.pem"), &[], 75, "not valid for name"),
        (format!("{socket}&sslmode=verify-full"), &[], 0, ""),
        (remote.clone(), &[("PGSSLMODE", "require")], 0, ""),
        (remote.clone(), &[("PGSSLROOTCERT", "../trusted.pem")], 0, ""),
        (remote.clone(), &[("PGSSLROOTCERT", "system"), TRUSTED_SYSTEM_ROOTS], 0, ""),
        (format!("{remote}&sslmode=verify-full"), &[("PGSSLMODE", "disable")], 75, BAD_CERTIFICATE),
        (local.clone(), &[("PGSSLMODE", "require"), ("PGSSLROOTCERT", "../untrusted.pem")], 75, BAD_CERTIFICATE),
        (local.clone(), &[("PGSSLMODE", "verify_full")], 2, "`PGSSLMODE` must be one of"),
        (local.clone(), &[("PGCHANNELBINDING", "require")], 2, "`PGCHANNELBINDING`"),
        (local.clone(), &[("PGSSLCRL", "list.pem")], 2, "`PGSSLCRL` is not supported"),
    ];
    assert_outcomes(&env, cases).await;
    for url in
        [format!("{remote}&sslrootcert=untrusted.pem"), format!("{local}?sslmode=verify-full&sslrootcert=trusted.pem")]
    {
        let settings = ConnectionSettings::parse("shop", &url, None, &env.resolve_path("")).unwrap();
        let ConnectOptions::Postgres(options) = settings.options else { panic!("expected PostgreSQL options") };
        assert_contains_all(read_default_time_zone(&options).await.unwrap_err().to_string(), &[BAD_CERTIFICATE]);
    }
    assert_ca_file_and_client_certificate_apply(&mut env).await;
    assert_rotation_applies_the_same_rules(&env).await;

    std::fs::create_dir(env.resolve_path(".postgresql")).unwrap();
    std::fs::copy(env.resolve_path("untrusted.pem"), env.resolve_path(".postgresql/root.crt")).unwrap();
    assert_outcomes(&env, &[(format!("{local}?sslmode=require"), &[], 75, BAD_CERTIFICATE)]).await;
}

#[tokio::test]
async fn mysql_tls_options_apply_as_in_the_mysql_client() {
    let (_server, mut env) = start_tls_server(Dialect::Mysql).await;
    let (local, remote) = (env.url.clone(), build_remote_url(&env));
    let cases: &[TestCase] = &[
        (remote.clone(), &[], 75, "Set `ca_file`"),
        (remote.clone(), &[TRUSTED_SYSTEM_ROOTS], 0, ""),
        (remote.replace("db.test", "other.test"), &[TRUSTED_SYSTEM_ROOTS], 75, "not valid for name"),
        (format!("{remote}&ssl-mode=REQUIRED"), &[], 0, ""),
        (format!("{remote}&ssl-mode=DISABLED"), &[], 0, ""),
        (format!("{remote}&ssl-ca=trusted.pem"), &[], 0, ""),
        (format!("{remote}&ssl-ca=untrusted.pem"), &[TRUSTED_SYSTEM_ROOTS], 75, BAD_CERTIFICATE),
        (format!("{local}?ssl-ca=trusted.pem"), &[], 0, ""),
        (format!("{local}?ssl-ca=untrusted.pem"), &[], 75, BAD_CERTIFICATE),
        (format!("{local}?ssl-mode=VERIFY_CA&ssl-ca=untrusted.pem"), &[TRUSTED_SYSTEM_ROOTS], 75, BAD_CERTIFICATE),
        (format!("{local}?ssl-mode=VERIFY_IDENTITY&ssl-ca=trusted.pem"), &[], 75, "not valid for name"),
    ];
    assert_outcomes(&env, cases).await;
    assert_ca_file_and_client_certificate_apply(&mut env).await;
    assert_rotation_applies_the_same_rules(&env).await;
}

#[tokio::test]
async fn a_server_without_tls_is_rejected_unless_the_url_allows_plaintext() {
    let server = Server::new("postgres").await;
    let mut env = TestEnvironment::new(Dialect::Postgres, &server.url).await;
    env.execute_sql("CREATE TABLE raw.src (id integer)").await;
    let (local, remote, no_tls) = (env.url.clone(), build_remote_url(&env), "server does not support TLS");
    let cases: &[TestCase] = &[
        (local.clone(), &[], 0, ""),
        (format!("{local}?ssl=true"), &[], 75, no_tls),
        (local.clone(), &[("PGREQUIRESSL", "1")], 75, no_tls),
        (remote.clone(), &[], 75, no_tls),
        (format!("{remote}&sslmode=prefer"), &[], 0, ""),
    ];
    assert_outcomes(&env, cases).await;
}

#[tokio::test]
async fn an_option_that_cannot_be_applied_is_rejected_by_name() {
    for_each_dialect(async |env| {
        write_certificates(&env.resolve_path(""), "trusted", &["client"]);
        let common_cases = [
            ("ssl_mode=verify-full", "option `ssl_mode` is not supported; remove it, or use `ssl"),
            ("useSSL=true", "option `useSSL` is not supported"),
            ("sslmode=allow", "option `sslmode` must be one of"),
            ("ssl-ca=missing.pem", "option `ssl-ca`: cannot read"),
            ("ssl-ca=trusted-client.key", "option `ssl-ca` must contain certificates"),
            ("sslcert=trusted-client.pem", "option `sslcert` is set alone"),
            (
                "sslcert=trusted-client.pem&sslkey=trusted.pem",
                "option `sslkey` must contain an unencrypted private key",
            ),
            ("ssl-mode=a&sslmode=b", "option `sslmode` conflicts with option `ssl-mode`"),
            ("statement-cache-capacity=1#&ssl-ca=trusted.pem", "not a valid URL"),
        ];
        let engine_cases: &[_] = env.choose_by_dialect(
            &[
                ("channel_binding=require", "option `channel_binding` supports only"),
                ("target_session_attrs=read-write", "option `target_session_attrs` supports only"),
                ("sslcrl=list.pem", "option `sslcrl` is not supported"),
                ("sslmode=verify-ca", "`verify-ca` without a CA file"),
                ("sslmode=prefer&sslrootcert=trusted.pem", "option `sslrootcert` conflicts with `prefer`"),
                ("sslmode=verify-ca&sslrootcert=system", "option `sslrootcert` conflicts with `verify-ca`"),
                ("sslmode=disable&ssl=true", "option `ssl` conflicts with `disable`"),
            ],
            &[
                ("ssl=true", "option `ssl` is not supported"),
                ("tls-version=TLSv1.3", "option `tls-version` is not supported"),
                ("ssl-mode=VERIFY_CA", "`VERIFY_CA` without a CA file"),
                ("ssl-mode=REQUIRED&ssl-ca=trusted.pem", "option `ssl-ca` conflicts with `REQUIRED`"),
            ],
        );
        let cases = common_cases.iter().chain(engine_cases);
        let cases: Vec<TestCase> =
            cases.map(|(query, error)| (format!("{}?{query}", env.url), &[][..], 2, *error)).collect();
        assert_outcomes(env, &cases).await;
    })
    .await;
}
