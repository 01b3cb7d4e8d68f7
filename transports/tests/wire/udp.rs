//! UDP datagrams on their way to a mock FPGA.

use std::net::UdpSocket;

use accl_testbed::{Capture, Host};
use accl_transports::Network;
use etherparse::{NetSlice, SlicedPacket, TransportSlice};

use crate::rig::{Caller, wire};
use crate::{messages, network};

/// P1 to P4, D1, D2.
pub fn datagrams_keep_the_rules(mtu: usize, packet: usize) {
    let hosts = Host::pair(mtu);
    let network = Network { pacing_rate: 100_000_000, ..network(&hosts, 1024) };
    let _fpga = hosts[1].enter(|| UdpSocket::bind(network.members[1].address)).unwrap();
    let capture = Capture::start(&hosts[1]);
    let mut caller = hosts[0].enter(|| Caller::start(accl_transports::udp::listen, &network));
    messages().iter().for_each(|message| caller.send(1, message).unwrap());
    caller.0.close(crate::rig::PATIENCE);

    let mut datagrams = Vec::new();
    for frame in capture.finish() {
        let sliced = SlicedPacket::from_ethernet(&frame).unwrap();
        let (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Udp(udp))) = (sliced.net, sliced.transport)
        else {
            continue;
        };
        assert!(ip.header().dont_fragment() && ip.header().options().is_empty());
        assert_eq!(network.members[0].address, (ip.header().source(), udp.source_port()).into());
        datagrams.push(udp.payload().to_vec());
    }
    let mut datagrams = datagrams.iter();
    for message in messages() {
        let mut bytes = wire(&message);
        bytes.resize(bytes.len().next_multiple_of(64), 0);
        assert!(
            bytes.chunks(packet).all(|expected| datagrams.next().is_some_and(|sent| sent == expected)),
            "{:?}",
            message.0
        );
    }
    assert_eq!(datagrams.len(), 0);
}
