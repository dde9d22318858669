//! Properties of host names.

use std::net::IpAddr;

/// Does not resolve names: a DNS response must not be able to turn TLS off.
pub fn is_loopback_host(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    address.is_ok_and(|address| address.to_canonical().is_loopback()) || host.eq_ignore_ascii_case("localhost")
}
