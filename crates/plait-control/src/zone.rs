//! Link-local endpoints, which name their interface: `[fe80::1%wan0]:7443` (RFC 4007, section 11).

use std::{
    fmt, io,
    net::{Ipv6Addr, SocketAddr, SocketAddrV6},
    os::unix::net::UnixDatagram,
};

use rustix::net::netdevice::name_to_index;

#[derive(Debug, Clone, PartialEq)]
pub struct ZonedAddress {
    pub ip: Ipv6Addr,
    pub interface: String,
    pub port: u16,
}

impl ZonedAddress {
    /// `None` if `endpoint` has another form.
    pub fn parse(endpoint: &str) -> Option<Self> {
        let (host, port) = endpoint.strip_prefix('[')?.rsplit_once("]:")?;
        let (ip, interface) = host.split_once('%')?;
        Some(Self { ip: ip.parse().ok()?, interface: interface.to_owned(), port: port.parse().ok()? })
    }

    /// An interface gets a new index each time that it is made, so this is looked up as a name is.
    pub fn resolve(&self) -> io::Result<SocketAddr> {
        let index = self.interface.parse().or_else(|_| {
            name_to_index(UnixDatagram::unbound()?, &self.interface)
                .map_err(|error| io::Error::other(format!("interface {}: {error}", self.interface)))
        })?;
        Ok(SocketAddrV6::new(self.ip, self.port, 0, index).into())
    }
}

impl fmt::Display for ZonedAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}%{}]:{}", self.ip, self.interface, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_found_by_its_name() {
        let resolve = |endpoint| ZonedAddress::parse(endpoint).unwrap().resolve();
        assert_eq!(resolve("[fe80::1%lo]:7443").unwrap(), "[fe80::1%1]:7443".parse().unwrap());
        assert!(resolve("[fe80::1%absent0]:7443").unwrap_err().to_string().contains("absent0"));
        assert_eq!(ZonedAddress::parse("[fe80::1]:7443"), None);
    }
}
