//! Addresses and host names as a file gives them.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use super::values::quoted;

/// An address whose port may be left to the start port.
#[derive(Clone, Copy, Debug)]
pub(super) struct Address {
    pub ip: IpAddr,
    pub port: Option<u16>,
}

/// Reads addresses, and looks each host name up once.
#[derive(Default)]
pub(super) struct Resolver {
    known: HashMap<String, IpAddr>,
}

impl Resolver {
    /// Reads `host`, `host:port`, an IPv6 address, or one in brackets with a port.
    pub fn address(&mut self, text: &str) -> Result<Address, String> {
        let text = text.trim();
        let (ip, port) = if let Ok(ip) = text.parse::<IpAddr>() {
            (ip, None)
        } else if let Ok(address) = text.parse::<SocketAddr>() {
            (address.ip(), Some(address.port()))
        } else if let Some((host, port)) = text.rsplit_once(':') {
            let port = port.parse().map_err(|_| format!("{} has no port from 1 to 65535", quoted(text)))?;
            (self.host(host)?, Some(port))
        } else {
            (self.host(text)?, None)
        };
        Ok(Address { ip: ip.to_canonical(), port })
    }

    fn host(&mut self, name: &str) -> Result<IpAddr, String> {
        if let Some(ip) = self.known.get(name) {
            return Ok(*ip);
        }
        if !is_host_name(name) {
            return Err(format!("{} is neither an IP address nor a host name", quoted(name)));
        }
        #[cfg(feature = "fuzzing")]
        if crate::fuzzing::OFFLINE.get() {
            return Ok(std::net::Ipv4Addr::new(192, 0, 2, name.len() as u8).into());
        }
        let found = (name, 0).to_socket_addrs().map_err(|error| format!("{}: {error}", quoted(name)))?;
        // IPv4 sorts first, as FPGAs need, and every rank picks the same one of several addresses.
        let ip = found.map(|address| address.ip()).min();
        let ip = ip.ok_or_else(|| format!("host {} has no address", quoted(name)))?;
        self.known.insert(name.to_owned(), ip);
        Ok(ip)
    }
}

/// Keeps mistyped addresses from the C library, which reads `10.1` as 10.0.0.1 and `010` as octal.
fn is_host_name(name: &str) -> bool {
    let is_number = |label: &str| label.starts_with("0x") || label.bytes().all(|byte| byte.is_ascii_digit());
    name.len() <= 253
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        && !name.to_lowercase().split('.').all(is_number)
}
