//! The workspace's binaries as child processes. Dropping a handle kills its process.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use rulebound::RemoteArguments;
use rulebound_client::Clients;
use rulebound_plan::documents::Id;

use super::{TestEnvironment, wait_until};

/// Searches the directory of the current executable and its parent, because test binaries are in `deps/`.
pub fn find_workspace_binary(name: &str) -> PathBuf {
    let current_executable = std::env::current_exe().unwrap();
    let found = current_executable
        .ancestors()
        .skip(1)
        .take(2)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built: run this through a script in scripts/"))
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub async fn capture(command: Command) -> Self {
        let output = tokio::process::Command::from(command).output().await.unwrap();
        let decode_utf8 = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: decode_utf8(output.stdout),
            stderr: decode_utf8(output.stderr),
        }
    }

    #[track_caller]
    pub fn expect_success(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Returns stdout followed by stderr.
    #[track_caller]
    pub fn expect_exit_code(self, expected_code: i32) -> String {
        assert_eq!(self.code, expected_code, "{}{}", self.stdout, self.stderr);
        self.stdout + &self.stderr
    }

    pub fn parse_json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:?}"))
    }
}

pub struct Process {
    child: Child,
    log_path: PathBuf,
}

impl Process {
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        let file = std::fs::File::create(&log).unwrap();
        Self {
            child: command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap(),
            log_path: log,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn read_log(&self) -> String {
        std::fs::read_to_string(&self.log_path).unwrap()
    }

    pub fn send_signal(&self, name: &str) {
        assert!(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.id())]).status().unwrap().success());
    }

    pub async fn wait_for_exit(&mut self) -> Option<i32> {
        wait_until("the process ends", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap().code()
    }

    /// A field of `/proc/PID/status`, in kB.
    pub fn read_memory_kb(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse().ok()).unwrap()
    }

    /// Waits until the service listens, and returns its URL.
    pub async fn wait_for_address(&mut self) -> String {
        let has_started = async || {
            assert!(self.child.try_wait().unwrap().is_none(), "{}", self.read_log());
            self.read_log().contains("\"listening\"")
        };
        wait_until("the service listens", has_started).await;
        let log = self.read_log();
        let line: serde_json::Value =
            serde_json::from_str(log.lines().find(|line| line.contains("\"listening\"")).unwrap()).unwrap();
        format!("http://{}", line["address"].as_str().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A compiler and a runner that share the keys and the store of the environment's CLI.
pub struct Services {
    pub compiler: Process,
    pub runner: Process,
    pub remote: RemoteArguments,
}

impl Services {
    pub fn build_clients(&self, token: Option<&str>) -> Clients {
        RemoteArguments { token: token.map(Into::into), ..self.remote.clone() }.create_clients().unwrap()
    }
}

impl TestEnvironment {
    /// Builds a `[[callers]]` entry whose token equals its name.
    pub fn build_caller_config(name: &str, permissions: &str) -> String {
        format!("[[callers]]\nname = \"{name}\"\ntoken_sha256 = \"{}\"\n{permissions}\n", Id::hash_bytes(name))
    }

    pub fn build_service_command(&self, service: &str) -> Command {
        let read_public_key = |name: &str| {
            rulebound_service::key_files::read_signing_key(&self.resolve_path(&format!(".rulebound/{name}.key")))
                .unwrap()
                .get_public_key()
        };
        let config = self.resolve_path(&format!("{service}-{:x}.toml", fastrand::u32(..)));
        std::fs::copy(self.resolve_path("rulebound.toml"), &config).unwrap();
        let admin =
            Self::build_caller_config("admin", "roles = [\"author\", \"publisher\", \"operator\"]\nrow_values = true");
        std::fs::OpenOptions::new().append(true).open(&config).unwrap().write_all(admin.as_bytes()).unwrap();
        let mut command = Command::new(find_workspace_binary(&format!("rulebound-{service}")));
        command.arg("--config").arg(config).current_dir(self.resolve_path(""));
        for (key, value) in [
            (format!("{service}__listen"), "127.0.0.1:0".into()),
            (format!("{service}__signing_key_file"), format!(".rulebound/{service}.key")),
            ("trust__compiler_keys".into(), format!("[\"{}\"]", read_public_key("compiler"))),
            ("trust__runner_keys".into(), format!("[\"{}\"]", read_public_key("runner"))),
        ] {
            command.env(format!("RULEBOUND__{}", key.to_uppercase()), value);
        }
        command
    }

    pub fn spawn_process(&self, command: Command) -> Process {
        Process::start(command, self.resolve_path(&format!("{:x}.log", fastrand::u32(..))))
    }

    /// Starts another runner replica, and returns it with its client.
    pub async fn start_runner(&self) -> (Process, Clients) {
        let mut runner = self.spawn_process(self.build_service_command("runner"));
        let remote = RemoteArguments {
            runner: Some(runner.wait_for_address().await),
            token: Some("admin".into()),
            ..RemoteArguments::default()
        };
        (runner, remote.create_clients().unwrap())
    }

    /// Starts both services, and points `self.clients` at them.
    pub async fn start_services(&mut self) -> Services {
        let [mut compiler, mut runner] =
            ["compiler", "runner"].map(|service| self.spawn_process(self.build_service_command(service)));
        let remote = RemoteArguments {
            compiler: Some(compiler.wait_for_address().await),
            runner: Some(runner.wait_for_address().await),
            ..RemoteArguments::default()
        };
        let services = Services { compiler, runner, remote };
        self.clients = services.build_clients(Some("admin"));
        services
    }

    pub fn build_cli_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(find_workspace_binary("rulebound"));
        command.args(arguments.split(' ')).current_dir(self.resolve_path(""));
        command
    }

    pub async fn run_cli(&self, arguments: &str) -> Output {
        Output::capture(self.build_cli_command(arguments)).await
    }

    pub async fn run_remote_cli(&self, Services { remote, .. }: &Services, arguments: &str) -> Output {
        let mut command = self.build_cli_command(arguments);
        command
            .env("RULEBOUND_COMPILER", remote.compiler.as_ref().unwrap())
            .env("RULEBOUND_RUNNER", remote.runner.as_ref().unwrap());
        command.env("RULEBOUND_TOKEN", "admin");
        Output::capture(command).await
    }
}

/// A dedicated database server, which the test may reconfigure or crash.
pub struct Server {
    kind: &'static str,
    directory: tempfile::TempDir,
    pub url: String,
}

fn build_servers_command(arguments: &[&str], directory: &Path) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/servers"));
    command.args(arguments).arg(directory);
    command
}

/// Returns the path of an external program, installing it if it is missing.
pub async fn find_tool(name: &str) -> String {
    Output::capture(build_servers_command(&["tool"], Path::new(name))).await.expect_success().trim().into()
}

impl Server {
    pub async fn new(kind: &'static str) -> Self {
        let mut server = Self { kind, directory: tempfile::tempdir().unwrap(), url: String::new() };
        server.start().await;
        server
    }

    pub fn get_directory(&self) -> &Path {
        self.directory.path()
    }

    pub async fn start(&mut self) {
        self.url = Output::capture(build_servers_command(&["start", self.kind], self.get_directory()))
            .await
            .expect_success()
            .trim()
            .into();
    }

    /// Stops this PostgreSQL server, and starts a hot standby from a copy of its files.
    pub async fn create_standby(&self) -> Self {
        super::Database::connect(&self.url).await.fetch_rows("CHECKPOINT").await;
        self.crash();
        let mut standby = Self { kind: self.kind, directory: tempfile::tempdir().unwrap(), url: String::new() };
        let mut copy = Command::new("cp");
        copy.arg("-a").arg(self.get_directory().join(".")).arg(standby.get_directory());
        Output::capture(copy).await.expect_success();
        std::fs::write(standby.get_directory().join("data/standby.signal"), "").unwrap();
        standby.start().await;
        standby
    }

    pub fn crash(&self) {
        assert!(build_servers_command(&["stop"], self.get_directory()).status().unwrap().success());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.crash();
    }
}
