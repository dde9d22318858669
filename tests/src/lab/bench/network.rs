//! A loopback proxy to a benchmark's database, which emulates the latency and bandwidth of a network.
//!
//! It uses threads, because tokio's timers round up to a millisecond.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

const ONE_WAY_DELAY: Duration = Duration::from_millis(1);
/// 1 Gbit/s in each direction, shared by all connections.
const TRANSMISSION_TIME_PER_BYTE: Duration = Duration::from_nanos(8);
/// How far a connection may fill the link's queue, and so delay the others.
const MAX_QUEUE_DELAY: Duration = Duration::from_millis(2);
const MAX_CHUNK_BYTES: usize = 1 << 16;
const MAX_CHUNKS_IN_FLIGHT: usize = 128;

/// The time at which one direction will have transmitted all that is queued.
type Link = Arc<Mutex<Instant>>;

pub struct NetworkProxy {
    pub url: String,
    address: SocketAddr,
    is_stopped: Arc<AtomicBool>,
}

impl NetworkProxy {
    pub fn start(url: &str) -> Self {
        let (account, rest) = url.split_once('@').unwrap();
        let (server_address, database) = rest.split_once('/').unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let proxy = Self { url: format!("{account}@{address}/{database}"), address, is_stopped: Arc::default() };
        let (server_address, is_stopped) = (server_address.to_owned(), proxy.is_stopped.clone());
        let [uplink, downlink] = [(); 2].map(|()| Link::new(Instant::now().into()));
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !is_stopped.load(Ordering::SeqCst)) {
                let (client, server) = (client.unwrap(), TcpStream::connect(&server_address).unwrap());
                spawn_relay(&client, &server, uplink.clone());
                spawn_relay(&server, &client, downlink.clone());
            }
        });
        proxy
    }
}

impl Drop for NetworkProxy {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::SeqCst);
        // Unblocks the listener.
        let _ = TcpStream::connect(self.address);
    }
}

/// One thread stamps each chunk with its arrival time and another delivers it, so that the delays of chunks overlap.
fn spawn_relay(source: &TcpStream, destination: &TcpStream, link: Link) {
    let (mut source, mut destination) = (source.try_clone().unwrap(), destination.try_clone().unwrap());
    destination.set_nodelay(true).unwrap();
    let (sender, receiver) = mpsc::sync_channel::<(Instant, Vec<u8>)>(MAX_CHUNKS_IN_FLIGHT);
    thread::spawn(move || {
        let mut buffer = vec![0; MAX_CHUNK_BYTES];
        while let Ok(length @ 1..) = source.read(&mut buffer) {
            let transmitted_at = reserve_link(&link, length);
            if sender.send((transmitted_at + ONE_WAY_DELAY, buffer[..length].to_vec())).is_err() {
                break;
            }
            sleep_until(transmitted_at - MAX_QUEUE_DELAY);
        }
    });
    thread::spawn(move || {
        for (arrival_time, chunk) in receiver {
            sleep_until(arrival_time);
            if destination.write_all(&chunk).is_err() {
                break;
            }
        }
        let _ = destination.shutdown(Shutdown::Write);
    });
}

/// Returns the time at which the last of `byte_count` bytes is transmitted.
fn reserve_link(link: &Link, byte_count: usize) -> Instant {
    let mut idle_at = link.lock().unwrap();
    *idle_at = Instant::now().max(*idle_at) + TRANSMISSION_TIME_PER_BYTE * byte_count as u32;
    *idle_at
}

fn sleep_until(deadline: Instant) {
    thread::sleep(deadline.saturating_duration_since(Instant::now()));
}
