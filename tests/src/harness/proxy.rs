//! A loopback proxy to a test's database, which injects a connection fault at a run's COMMIT.

use std::sync::{Arc, Mutex};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CommitFault {
    /// The server receives no COMMIT, and its connection stays open.
    BeforeCommit,
    /// The server receives the COMMIT, and the client is disconnected immediately.
    AfterCommit,
    /// The server replies to the COMMIT, and the reply is dropped.
    BeforeReply,
}

#[derive(Default)]
struct ProxyState {
    fault: Option<CommitFault>,
    causes_outage: bool,
    is_down: bool,
    /// Whether the client's connection hangs instead of being closed.
    hangs_client: bool,
    drops_traffic: bool,
    /// The bytes that clients have sent. None unless recording has started.
    requests: Option<Vec<u8>>,
}

pub struct FaultProxy {
    pub url: String,
    state: Arc<Mutex<ProxyState>>,
    task: JoinHandle<()>,
}

impl FaultProxy {
    pub async fn start(url: &str) -> Self {
        let (account, rest) = url.split_once('@').unwrap();
        let (server, database) = rest.split_once('/').unwrap();
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<ProxyState>>::default());
        let disable_tls = if url.starts_with("postgres") { "sslmode=disable" } else { "ssl-mode=DISABLED" };
        let url = format!("{account}@{}/{database}?{disable_tls}", listener.local_addr().unwrap());
        let (server, shared) = (server.to_owned(), state.clone());
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                if !shared.lock().unwrap().is_down {
                    tokio::spawn(relay_connection(client, server.clone(), shared.clone()));
                }
            }
        });
        Self { url, state, task }
    }

    /// Disconnects the client once, at the next COMMIT that follows a ledger insert.
    pub fn inject_disconnect(&self, fault: CommitFault) {
        self.state.lock().unwrap().fault = Some(fault);
    }

    /// Like [`Self::inject_disconnect`], then refuses every connection until [`Self::recover`].
    pub fn inject_outage(&self, fault: CommitFault) {
        *self.state.lock().unwrap() = ProxyState { fault: Some(fault), causes_outage: true, ..ProxyState::default() };
    }

    /// Like [`Self::inject_disconnect`], but the client's connection stays open and gets no reply.
    pub fn inject_hang(&self, fault: CommitFault) {
        *self.state.lock().unwrap() = ProxyState { fault: Some(fault), hangs_client: true, ..ProxyState::default() };
    }

    /// Discards all later requests without closing any connection.
    pub fn drop_all_traffic(&self) {
        self.state.lock().unwrap().drops_traffic = true;
    }

    pub fn start_recording(&self) {
        self.state.lock().unwrap().requests = Some(Vec::new());
    }

    /// Returns the bytes that clients have sent since [`Self::start_recording`].
    pub fn stop_recording(&self) -> Vec<u8> {
        self.state.lock().unwrap().requests.take().expect("recording has not started")
    }

    pub fn has_injected_fault(&self) -> bool {
        self.state.lock().unwrap().fault.is_none()
    }

    pub fn recover(&self) {
        *self.state.lock().unwrap() = ProxyState::default();
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn relay_connection(mut client: TcpStream, server: String, state: Arc<Mutex<ProxyState>>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut request_buffer, mut response_buffer, mut has_ledger_insert) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
    let (fault, request_length) = loop {
        let read = tokio::select! {
            read = client.read(&mut request_buffer) => read?,
            read = server.read(&mut response_buffer) => match read? {
                0 => return Ok(()),
                read => { client.write_all(&response_buffer[..read]).await?; continue }
            },
        };
        if read == 0 || state.lock().unwrap().is_down {
            return Ok(());
        }
        if state.lock().unwrap().drops_traffic {
            continue;
        }
        if let Some(requests) = &mut state.lock().unwrap().requests {
            requests.extend(&request_buffer[..read]);
        }
        let sent = String::from_utf8_lossy(&request_buffer[..read]);
        if sent.trim_end_matches('\0').ends_with("COMMIT") && std::mem::take(&mut has_ledger_insert) {
            let mut state = state.lock().unwrap();
            if let Some(fault) = state.fault.take() {
                state.is_down = state.causes_outage;
                break (fault, read);
            }
        }
        has_ledger_insert |= sent.contains("INSERT INTO") && sent.contains("ledger");
        server.write_all(&request_buffer[..read]).await?;
    };
    if fault != CommitFault::BeforeCommit {
        server.write_all(&request_buffer[..request_length]).await?;
    }
    if fault == CommitFault::BeforeReply {
        server.read(&mut response_buffer).await.map(drop)?;
    }
    let _hanging_client = state.lock().unwrap().hangs_client.then_some(client);
    while server.read(&mut response_buffer).await? > 0 {}
    Ok(())
}
