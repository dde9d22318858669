//! Reads the time zone that PostgreSQL gives to a client that requests none.
//!
//! The driver always requests UTC in its startup message, which hides the server's, the database's and the role's
//! setting from its sessions. This module performs a startup without it, over the driver's own TLS implementation.

use std::{collections::BTreeMap, io, net::IpAddr, pin::Pin};

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use percent_encoding::percent_decode_str;
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256},
    },
    message::{
        backend::{ErrorResponseBody, Message},
        frontend,
    },
};
use sqlx::{
    ConnectOptions as _, Error, Result,
    postgres::{PgConnectOptions, PgSslMode},
};
use sqlx_core::net::{
    Socket, SocketIntoBox,
    tls::{self, CertificateInput, TlsConfig},
};
use tokio::net::{TcpStream, UnixStream};

/// Far above the size of any startup response.
const MAX_MESSAGE_BYTES: usize = 1 << 20;

type SocketFuture<'a> = Pin<Box<dyn Future<Output = Result<Box<dyn Socket>>> + Send + 'a>>;

/// The options for which the driver has no getter.
struct PrivateOptions {
    password: Vec<u8>,
    parameters: BTreeMap<String, String>,
}

impl PrivateOptions {
    fn extract(options: &PgConnectOptions) -> Self {
        // The driver panics on a user or host that is not valid in a URL.
        let url = options.clone().username("user").host("localhost").to_url_lossy();
        Self {
            password: percent_decode_str(url.password().unwrap_or_default()).collect(),
            parameters: url.query_pairs().into_owned().collect(),
        }
    }

    fn get_pem(&self, name: &str) -> Option<CertificateInput> {
        self.parameters.get(name).map(|pem| CertificateInput::Inline(pem.clone().into_bytes()))
    }
}

struct MessageStream {
    socket: Box<dyn Socket>,
    received: BytesMut,
}

impl MessageStream {
    async fn send_message(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut bytes = BytesMut::new();
        encode(&mut bytes)?;
        while !bytes.is_empty() {
            match self.socket.write(&bytes).await? {
                0 => return Err(io::Error::from(io::ErrorKind::WriteZero).into()),
                byte_count => drop(bytes.split_to(byte_count)),
            }
        }
        Ok(self.socket.flush().await?)
    }

    /// Returns the number of bytes that were read into `buffer`, which is at least 1.
    async fn read_bytes(&mut self, mut buffer: &mut [u8]) -> Result<usize> {
        match self.socket.read(&mut buffer).await? {
            0 => Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
            byte_count => Ok(byte_count),
        }
    }

    async fn receive_message(&mut self) -> Result<Message> {
        let mut buffer = [0; 1_024];
        loop {
            // `parse` allocates the length that the header declares.
            if self.received.get(1..5).is_some_and(|length| length > &(MAX_MESSAGE_BYTES as u32).to_be_bytes()[..]) {
                return Err(Error::Protocol("the server sent an oversized message".into()));
            }
            if let Some(message) = Message::parse(&mut self.received)? {
                return Ok(message);
            }
            let byte_count = self.read_bytes(&mut buffer).await?;
            self.received.extend(buffer.iter().take(byte_count));
        }
    }
}

async fn connect_socket(options: &PgConnectOptions, private: &PrivateOptions, host: &str) -> Result<Box<dyn Socket>> {
    let port = options.get_port();
    let socket_directory = options.get_socket().cloned().or_else(|| host.starts_with('/').then(|| host.into()));
    if let Some(directory) = socket_directory {
        return Ok(Box::new(UnixStream::connect(directory.join(format!(".s.PGSQL.{port}"))).await?));
    }
    let socket = match private.parameters.get("hostaddr") {
        Some(address) => TcpStream::connect((address.parse::<IpAddr>().map_err(Error::config)?, port)).await?,
        None => TcpStream::connect((host, port)).await?,
    };
    socket.set_nodelay(true)?;
    Ok(Box::new(socket))
}

/// Negotiates and verifies TLS as the driver does for the same `options`.
async fn open_stream(options: &PgConnectOptions, private: &PrivateOptions) -> Result<MessageStream> {
    let (host, mode) = (options.get_host().trim_matches(['[', ']']), options.get_ssl_mode());
    let mut stream = MessageStream { socket: connect_socket(options, private, host).await?, received: BytesMut::new() };
    let (accept_invalid_certs, accept_invalid_hostnames) = match mode {
        PgSslMode::Disable | PgSslMode::Allow => return Ok(stream),
        PgSslMode::Prefer | PgSslMode::Require => (true, true),
        PgSslMode::VerifyCa => (false, true),
        PgSslMode::VerifyFull => (false, false),
    };
    stream
        .send_message(|bytes| {
            frontend::ssl_request(bytes);
            Ok(())
        })
        .await?;
    let mut response = [0];
    stream.read_bytes(&mut response).await?;
    match (&response, mode) {
        (b"S", _) => {}
        (b"N", PgSslMode::Prefer) => return Ok(stream),
        _ => return Err(Error::Tls("server does not support TLS".into())),
    }
    let [roots, certificate, key] = ["sslrootcert", "sslcert", "sslkey"].map(|name| private.get_pem(name));
    let config = TlsConfig {
        accept_invalid_certs,
        accept_invalid_hostnames,
        root_cert_path: roots.as_ref(),
        client_cert_path: certificate.as_ref(),
        client_key_path: key.as_ref(),
    };
    let connector = tls::connector(config).await?;
    // The compiler cannot prove that the unboxed future is `Send`.
    let handshake: SocketFuture<'_> = Box::pin(tls::handshake(stream.socket, host, &connector, SocketIntoBox));
    let socket = handshake.await?;
    Ok(MessageStream { socket, received: BytesMut::new() })
}

fn build_server_error(response: &ErrorResponseBody) -> Result<Error> {
    let fields = response.fields().filter(|field| Ok(matches!(field.type_(), b'C' | b'M')));
    let texts: Vec<_> = fields.map(|field| Ok(String::from_utf8_lossy(field.value_bytes()).into_owned())).collect()?;
    Ok(io::Error::other(texts.join(": ")).into())
}

/// Opens and closes one connection. The server, or a pooler, reports the zone during startup, so it runs no query.
pub async fn read_default_time_zone(options: &PgConnectOptions) -> Result<String> {
    let (private, user) = (PrivateOptions::extract(options), options.get_username());
    let mut stream = open_stream(options, &private).await?;
    let parameters = [
        ("user", Some(user)),
        ("database", options.get_database()),
        ("client_encoding", Some("UTF8")),
        ("application_name", options.get_application_name()),
        ("options", options.get_options()),
    ];
    let parameters: Vec<_> = parameters.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    stream.send_message(|bytes| frontend::startup_message(parameters, bytes)).await?;
    let (mut scram, mut time_zone) = (ScramSha256::new(&private.password, ChannelBinding::unsupported()), None);
    loop {
        match stream.receive_message().await? {
            Message::AuthenticationCleartextPassword => {
                stream.send_message(|bytes| frontend::password_message(&private.password, bytes)).await?
            }
            Message::AuthenticationMd5Password(request) => {
                let hash = md5_hash(user.as_bytes(), &private.password, request.salt());
                stream.send_message(|bytes| frontend::password_message(hash.as_bytes(), bytes)).await?
            }
            Message::AuthenticationSasl(_) => {
                stream
                    .send_message(|bytes| frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), bytes))
                    .await?
            }
            Message::AuthenticationSaslContinue(challenge) => {
                scram.update(challenge.data())?;
                stream.send_message(|bytes| frontend::sasl_response(scram.message(), bytes)).await?
            }
            Message::AuthenticationSaslFinal(signature) => scram.finish(signature.data())?,
            Message::ParameterStatus(status) if status.name()?.eq_ignore_ascii_case("TimeZone") => {
                time_zone = Some(status.value()?.to_owned())
            }
            Message::AuthenticationOk
            | Message::ParameterStatus(_)
            | Message::BackendKeyData(_)
            | Message::NoticeResponse(_) => {}
            Message::ReadyForQuery(_) => break,
            Message::ErrorResponse(response) => return Err(build_server_error(&response)?),
            _ => return Err(Error::Protocol("the server sent an unexpected message during startup".into())),
        }
    }
    stream
        .send_message(|bytes| {
            frontend::terminate(bytes);
            Ok(())
        })
        .await?;
    time_zone.ok_or_else(|| io::Error::other("the server did not report `TimeZone`").into())
}
