//! The UDP port at which this rank takes packets (Q13).

use std::fs;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::path::{Path, PathBuf};

use crate::rdma::ROCE_PORT;
use crate::udp::port::Port;
use crate::{Network, StartError};

/// Where Linux lists the RDMA devices.
const DEVICES: &str = "/sys/class/infiniband";

/// Binds the rank's own port, or RoCE's if there are `senders` that can send to no other.
pub(super) fn claim(network: &Network, senders: Option<&str>) -> Result<(Port, SocketAddrV4), StartError> {
    let unusable = |reason: String| network.unusable(network.local, reason);
    let SocketAddr::V4(mut address) = network.address() else {
        return Err(unusable("the transport roce needs IPv4 addresses".into()));
    };
    let mut need = format!("this rank's address has UDP port {ROCE_PORT}");
    if let Some(senders) = senders {
        address.set_port(ROCE_PORT);
        need = format!("{senders} send to UDP port {ROCE_PORT}");
    }
    if address.port() == ROCE_PORT
        && let Some(device) = roce_device(Path::new(DEVICES), *address.ip())
    {
        return Err(unusable(format!("{need}, which {}", taken_by(&device))));
    }
    match Port::claim(address.into(), &[]) {
        Ok((port, _)) => Ok((port, address)),
        Err(error) if error.kind() == ErrorKind::AddrInUse && senders.is_some() => Err(unusable(format!(
            "{need}, which is in use at this address; end the rank that holds it, remove Soft-RoCE, or give \
             this rank another IP address"
        ))),
        Err(error) => Err(network.unbound(error)),
    }
}

/// The folder of the device that has `ip` as a RoCE v2 GID. It takes RoCE's packets before any
/// socket, though binding the port succeeds.
fn roce_device(devices: &Path, ip: Ipv4Addr) -> Option<PathBuf> {
    // An entry of a GID table that is not in use holds zeros, and its type cannot be read.
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let has_address = |port: PathBuf| {
        entries(&port.join("gids")).any(|gid| {
            let kind = port.join("gid_attrs/types").join(gid.file_name().unwrap_or_default());
            read(&gid).trim().parse::<Ipv6Addr>() == Ok(ip.to_ipv6_mapped())
                && read(&kind).trim() == "RoCE v2"
        })
    };
    entries(devices).find(|device| entries(&device.join("ports")).any(has_address))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// What a device does with the port, and the ways out.
fn taken_by(device: &Path) -> String {
    let name = device.file_name().unwrap_or_default().display();
    let pci = fs::read_link(device.join("device")).unwrap_or_else(|_| "ADDRESS".into());
    let pci = pci.file_name().unwrap_or_default().display();
    // Soft-RoCE names the interface that it runs on.
    let remedy = match device.join("parent").exists() {
        true => format!("`rdma link delete {name}` and `rmmod rdma_rxe`"),
        false => format!(
            "`devlink dev param set pci/{pci} name enable_roce value false cmode driverinit` and \
             `devlink dev reload pci/{pci}`"
        ),
    };
    format!(
        "the RDMA device {name} takes at this address before any socket; turn its RoCE off with {remedy}, give \
         this rank an address on a port without RoCE, or use the transport verbs if no FPGA speaks Coyote's dialect"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The files are those of Linux's `Documentation/ABI/stable/sysfs-class-infiniband`.
    #[test]
    fn only_a_roce_v2_gid_of_the_address_takes_the_port() {
        let devices = tempfile::tempdir().unwrap();
        for (device, port, index, last, kind) in [
            ("mlx5_0", 1, 2, 1, "IB/RoCE v1"),
            ("mlx5_1", 1, 0, 9, "RoCE v2"),
            ("mlx5_1", 2, 3, 2, "RoCE v2"),
            ("rxe0", 1, 1, 3, "RoCE v2"),
        ] {
            let port = devices.path().join(format!("{device}/ports/{port}"));
            let gid = format!("0000:0000:0000:0000:0000:ffff:c000:02{last:02x}");
            for (folder, text) in [("gids", &*gid), ("gid_attrs/types", kind)] {
                fs::create_dir_all(port.join(folder)).unwrap();
                fs::write(port.join(format!("{folder}/{index}")), format!("{text}\n")).unwrap();
            }
        }
        std::os::unix::fs::symlink("../../../0000:06:00.1", devices.path().join("mlx5_1/device")).unwrap();
        fs::write(devices.path().join("rxe0/parent"), "eth0\n").unwrap();

        let refusal =
            |last| roce_device(devices.path(), Ipv4Addr::new(192, 0, 2, last)).as_deref().map(taken_by);
        assert_eq!([refusal(1), refusal(4)], [None, None]);
        assert!(
            refusal(2)
                .unwrap()
                .contains("devlink dev param set pci/0000:06:00.1 name enable_roce value false")
        );
        assert!(refusal(3).unwrap().contains("rdma link delete rxe0"));
        assert_eq!(roce_device(&devices.path().join("absent"), Ipv4Addr::LOCALHOST), None);
    }
}
