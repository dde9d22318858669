//! TCP keepalive for database connections. Without it, a read from an unreachable server blocks forever.

use std::{os::fd::RawFd, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use sqlx::{Database, pool::PoolOptions};

/// The driver neither sets keepalive nor exposes its socket, so after each connect the option is set on all TCP sockets
/// of the process that lack it. It does no harm to those of gRPC.
pub fn enable_keepalive<D: Database>(options: PoolOptions<D>) -> PoolOptions<D> {
    options.after_connect(|_, _| {
        set_keepalive_on_open_sockets();
        Box::pin(std::future::ready(Ok(())))
    })
}

fn set_keepalive_on_open_sockets() {
    let keepalive =
        TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);
    let names = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten().map(|entry| entry.file_name());
    for descriptor in
        names.filter_map(|name| name.to_str()?.parse::<RawFd>().ok()).filter(|descriptor| *descriptor >= 0)
    {
        // Each call fails without effect on a descriptor that is closed or is not a connected socket.
        let socket = SockRef::from(&descriptor);
        let is_tcp = socket.peer_addr().is_ok_and(|address| address.as_socket().is_some());
        if is_tcp && socket.keepalive().is_ok_and(|is_enabled| !is_enabled) {
            drop(socket.set_tcp_keepalive(&keepalive));
        }
    }
}
