//! Choosing the device, port and GID, and saying what to do when there is none.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv6Addr};

use rustix::process::{Resource, getrlimit};

use super::ffi::Context;
use crate::rdma::Settings;
use crate::rdma::queue_pair::FULL_MEMBER;

/// An address of a device's port.
#[derive(Clone, Debug)]
pub(super) struct Gid {
    pub device: String,
    pub port: u8,
    pub index: u8,
    pub address: Ipv6Addr,
    pub network: Network,
    /// Whether the port is up.
    pub active: bool,
    pub mtu: u32,
    pub lid: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub(super) enum Network {
    InfiniBand,
    #[strum(to_string = "RoCE v1")]
    RoceV1,
    #[strum(to_string = "RoCE v2")]
    RoceV2,
    /// Its queue pairs are connected by a connection manager alone, so it cannot serve.
    #[strum(to_string = "iWARP")]
    Iwarp,
    /// Such as usNIC and EFA, which have no reliable connections.
    #[strum(to_string = "another transport")]
    Other,
}

/// An entry of a port's table of partition keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Partition {
    pub index: u16,
    pub key: u16,
}

/// Opens the device for the rank at `ip`.
pub(super) fn open(settings: &Settings, ip: IpAddr) -> Result<(Context, Gid), String> {
    const NO_DEVICE: &str = "this host has no RDMA device; check `ibv_devices`, load the card's driver and \
                             install ibverbs-providers, or use the transport roce, which needs no card";
    let devices = Context::all().map_err(|error| match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => {
            "libibverbs.so.1 is not installed; install rdma-core (on Debian, ibverbs-providers)".into()
        }
        Some(libc::ENOSYS) => NO_DEVICE.into(),
        _ => format!("cannot list the RDMA devices: {error}"),
    })?;
    let (mut contexts, mut gids, mut failure) = (Vec::new(), Vec::new(), None);
    for device in devices {
        match device.and_then(|context| Ok((context.gids()?, context))) {
            Ok((own, context)) => {
                gids.extend(own);
                contexts.push(context);
            }
            Err(error) => failure = Some(error),
        }
    }
    let gid = choose(&gids, settings, ip).map_err(|reason| match failure {
        Some(error) => format!("cannot open an RDMA device: {error}; check access to /dev/infiniband"),
        None if contexts.is_empty() => NO_DEVICE.into(),
        None => reason,
    })?;
    let context = contexts.into_iter().find(|context| context.name == gid.device);
    Ok((context.expect("each GID is of an open device"), gid.clone()))
}

/// The entry of `table` for the `wanted` partition, as a full member if it can be. By default, the first.
pub(super) fn partition(table: &[u16], wanted: Option<u16>) -> Result<Partition, String> {
    let Some(wanted) = wanted else {
        return Ok(Partition { index: 0, key: table.first().copied().unwrap_or(u16::MAX) });
    };
    let entries = (0..=u16::MAX).zip(table).map(|(index, &key)| Partition { index, key });
    let valid = entries.filter(|entry| entry.key & !FULL_MEMBER != 0);
    let fitting = valid.clone().filter(|entry| entry.key | FULL_MEMBER == wanted | FULL_MEMBER);
    fitting.max_by_key(|entry| entry.key).ok_or_else(|| {
        let keys: Vec<_> = valid.take(12).map(|entry| format!("{:#06x}", entry.key)).collect();
        format!(
            "its port is not in the partition {wanted:#06x}; set partition_key to one of: {}",
            keys.join(", ")
        )
    })
}

/// Explains why `what` could not be had. Queues count as locked memory too.
pub(super) fn shortage(what: &str, error: io::Error) -> io::Error {
    match (error.kind(), getrlimit(Resource::Memlock).current) {
        (ErrorKind::OutOfMemory | ErrorKind::PermissionDenied, Some(limit)) => io::Error::new(
            ErrorKind::OutOfMemory,
            format!(
                "cannot lock {what} in memory, since this process may lock only {} KiB; raise `ulimit -l`, or \
                 memlock in /etc/security/limits.conf",
                limit >> 10
            ),
        ),
        (kind, _) => io::Error::new(kind, format!("cannot set up {what}: {error}")),
    }
}

/// The GID that is the rank's address. Failing that, one that was asked for by its index, or that can
/// serve although it is not: on InfiniBand, or when all ranks are on this host.
fn choose<'a>(gids: &'a [Gid], settings: &Settings, ip: IpAddr) -> Result<&'a Gid, String> {
    let allowed = gids.iter().filter(|gid| {
        settings.device.as_ref().is_none_or(|device| *device == gid.device)
            && settings.port.is_none_or(|port| port == gid.port)
            && settings.gid_index.is_none_or(|index| index == gid.index)
    });
    let is_foreign = |gid: &Gid| matches!(gid.network, Network::Iwarp | Network::Other);
    if let Some(gid) = allowed.clone().next().filter(|_| allowed.clone().all(is_foreign)) {
        return Err(format!(
            "{gid} is neither InfiniBand nor RoCE; choose another device, or use the transport tcp"
        ));
    }
    let distance = |gid: &Gid| match (gid.network, gid.address.to_canonical()) {
        _ if is_foreign(gid) => None,
        (Network::RoceV2, address) if address == ip => Some(0),
        (Network::RoceV2, IpAddr::V4(_)) if ip.is_loopback() => Some(1),
        (Network::InfiniBand, _) => Some(1),
        _ => settings.gid_index.map(|_| 2),
    };
    let best = allowed.filter_map(|gid| Some((distance(gid)?, gid)));
    match best.min_by_key(|&(distance, gid)| (distance, !gid.active)) {
        Some((_, gid)) if gid.active => Ok(gid),
        Some((_, gid)) => Err(format!("the port of {gid} is down; check its cable, and `rdma link`")),
        None => {
            let all: Vec<_> = gids.iter().take(12).map(Gid::to_string).collect();
            Err(format!(
                "no RDMA device fits this address and the keys under [rdma]; give the rank its card's address, \
                 or set device, port and gid_index to one of: {}",
                all.join(", ")
            ))
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, port, index, address, network, .. } = self;
        write!(f, "{device} port {port} GID {index} ({}, {network})", address.to_canonical())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_is_found_by_its_key() {
        let table = [0x7fff, 0, 0x0002, 0x8002, 0x0003];
        for (wanted, index) in [(None, 0), (Some(0xffff), 0), (Some(2), 3), (Some(0x8003), 4)] {
            assert_eq!(partition(&table, wanted), Ok(Partition { index, key: table[usize::from(index)] }));
        }
        assert!(partition(&table, Some(4)).unwrap_err().ends_with("one of: 0x7fff, 0x0002, 0x8002, 0x0003"));
    }

    #[test]
    fn the_address_or_the_keys_pick_the_gid() {
        let gid = |device: &str, index, address: &str, network| {
            let (address, active) = (address.parse().unwrap(), device != "down");
            Gid { device: device.into(), port: 1, index, address, network, active, mtu: 4096, lid: 0 }
        };
        let gids = [
            gid("down", 1, "::ffff:192.0.2.9", Network::RoceV2),
            gid("eth", 1, "fe80::1", Network::RoceV2),
            gid("eth", 2, "::ffff:192.0.2.1", Network::RoceV1),
            gid("eth", 3, "::ffff:192.0.2.1", Network::RoceV2),
            gid("iwarp", 0, "200:ff:fe00::", Network::Iwarp),
            gid("ib", 0, "fe80::2", Network::InfiniBand),
        ];
        let cases = [
            ("192.0.2.1", None, None, None, "eth port 1 GID 3"),
            ("127.0.0.1", None, None, None, "eth port 1 GID 3"),
            ("192.0.2.7", None, None, None, "ib port 1 GID 0"),
            ("192.0.2.1", Some("ib"), None, None, "ib port 1 GID 0"),
            ("192.0.2.1", None, None, Some(2), "eth port 1 GID 2"),
            ("192.0.2.7", None, None, Some(0), "ib port 1 GID 0"),
            (
                "192.0.2.7",
                Some("iwarp"),
                None,
                Some(0),
                "iwarp port 1 GID 0 (200:ff:fe00::, iWARP) is neither",
            ),
            ("192.0.2.9", None, None, None, "the port of down port 1"),
            ("192.0.2.7", Some("eth"), None, None, "no RDMA device fits"),
            ("192.0.2.1", None, Some(2), None, "no RDMA device fits"),
        ];
        for (ip, device, port, gid_index, expected) in cases {
            let settings =
                Settings { device: device.map(String::from), port, gid_index, ..Settings::default() };
            let outcome =
                choose(&gids, &settings, ip.parse().unwrap()).map_or_else(|error| error, Gid::to_string);
            assert!(outcome.starts_with(expected), "{ip}, {settings:?}: {outcome}");
        }
    }
}
