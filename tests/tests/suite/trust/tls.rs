use std::{path::Path, process::Command};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rulebound_core::Dialect;
use rulebound_tests::harness::{Output, Server, TestEnvironment, with_environment};

use crate::assert_contains_all;

/// Writes a new CA to `NAME.pem`, and `NAME-SUBJECT.pem` and `NAME-SUBJECT.key` for each of `subjects`.
pub fn write_certificates(directory: &Path, name: &str, subjects: &[&str]) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    std::fs::write(directory.join(format!("{name}.pem")), issuer.pem()).unwrap();
    for subject in subjects {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([subject.to_string()]).unwrap().signed_by(&key, &issuer).unwrap();
        std::fs::write(directory.join(format!("{name}-{subject}.pem")), certificate.pem()).unwrap();
        std::fs::write(directory.join(format!("{name}-{subject}.key")), key.serialize_pem()).unwrap();
    }
}

#[tokio::test]
async fn a_client_certificate_authenticates_only_if_the_trusted_ca_signed_it() {
    with_environment(Dialect::Postgres, async |env| {
        write_certificates(&env.resolve_path(""), "trusted", &["localhost", "scheduler", "unknown"]);
        write_certificates(&env.resolve_path(""), "untrusted", &["scheduler"]);
        let tls = "[tls]\ncert_file = \"trusted-localhost.pem\"\nkey_file = \"trusted-localhost.key\"\nclient_ca_file = \"trusted.pem\"";
        env.extend_config(&format!("{tls}\n[[callers]]\nname = \"scheduler\"\ncertificate_name = \"scheduler\"\nroles = [\"viewer\"]")).await;
        let mut runner = env.spawn_process(env.build_service_command("runner"));
        let address = runner.wait_for_address().await.replace("http://127.0.0.1", "https://localhost");
        let build_certificate_arguments = |name: &str| format!("--ca-file trusted.pem --cert-file {name}.pem --key-file {name}.key");
        for (arguments, code) in [
            (build_certificate_arguments("trusted-scheduler"), 0),
            ("--ca-file trusted.pem --token admin".into(), 0),
            ("--ca-file trusted.pem".into(), 3),
            (build_certificate_arguments("trusted-unknown"), 3),
            (build_certificate_arguments("untrusted-scheduler"), 75),
            ("--ca-file untrusted.pem --token admin".into(), 75),
        ] {
            let output = env.run_cli(&format!("runs --runner {address} {arguments}")).await;
            assert_eq!(output.code, code, "{arguments}: {output:?}");
        }
    })
    .await;
}

#[tokio::test]
async fn listening_beyond_loopback_needs_tls() {
    with_environment(Dialect::Postgres, async |env| {
        let mut command = env.build_service_command("runner");
        // A documentation address (RFC 5737), which no interface has.
        command.env("RULEBOUND__RUNNER__LISTEN", "192.0.2.1:0");
        assert_contains_all(Output::capture(command).await.stderr, &["needs `tls.cert_file`", "provided_by_mesh"]);
    })
    .await;
}

#[tokio::test]
async fn a_datasource_certificate_is_verified_against_its_ca() {
    for (dialect, [certificate, key], option) in [
        (Dialect::Postgres, ["server.crt", "server.key"], "sslmode=verify-full&sslrootcert"),
        (Dialect::Mysql, ["server-cert.pem", "server-key.pem"], "ssl-mode=VERIFY_IDENTITY&ssl-ca"),
    ] {
        let mut server = Server::new(dialect.as_str()).await;
        let directory = server.get_directory().to_owned();
        write_certificates(&directory, "trusted", &["localhost"]);
        write_certificates(&directory, "untrusted", &[]);
        if dialect == Dialect::Postgres {
            rulebound_tests::harness::Database::connect(&server.url)
                .await
                .fetch_rows("ALTER SYSTEM SET ssl = on")
                .await;
        }
        server.crash();
        for (from, to) in
            [("trusted-localhost.pem", certificate), ("trusted-localhost.key", key), ("trusted.pem", "ca.pem")]
        {
            assert!(
                Command::new("install")
                    .args(["-m", "600", from, &format!("data/{to}")])
                    .current_dir(&directory)
                    .status()
                    .unwrap()
                    .success()
            );
        }
        server.start().await;

        let mut env = TestEnvironment::new(dialect, &server.url).await;
        let build_url = |host: &str, authority: &str| {
            format!("{}?{option}={}/{authority}.pem", server.url.replace("127.0.0.1", host), directory.display())
        };
        env.configure_datasource(&build_url("localhost", "trusted"), "").await;
        env.publish_customers_example().await;
        env.run_flow().await;
        for untrusted in [build_url("localhost", "untrusted"), build_url("127.0.0.1", "trusted")] {
            env.configure_datasource(&untrusted, "").await;
            assert_contains_all(env.expect_run_failure().await, &["DATASOURCE_UNAVAILABLE", "certificate"]);
        }
    }
}
