//! Fuzz targets for arriving datagrams.

use accl_protocol::header::{Header, WORD};

use super::cpu::{CpuLink, Probing};
use super::datagram::Purpose;
use super::port::Port;
use super::reassembly::Reassembly;
use crate::fuzzing::{drain, packets};
use crate::packets::{MAX_PACKET, Sender};

/// An FPGA's datagrams (D3, D4). A packet longer than any stands for several.
pub fn udp_fpga(input: &[u8]) {
    let mut receiver = Reassembly::new(0);
    for packet in packets(input).flat_map(|packet| packet.chunks(MAX_PACKET)) {
        receiver.inbox.spare(packet.len()).copy_from_slice(packet);
        receiver.admit(packet.len());
        drain(&mut receiver.inbox);
    }
}

/// A CPU rank's datagrams (D8 to D11), over loopback, while this end sends against their credit.
pub fn udp_cpu(input: &[u8]) {
    let [ours, theirs] = [(); 2].map(|()| Port::claim(([127, 0, 0, 1], 0).into(), &[]).expect("a port").0);
    for (port, other) in [(&ours, &theirs), (&theirs, &ours)] {
        other.socket.local_addr().and_then(|address| port.socket.connect(&address)).expect("loopback");
    }
    let mut link = CpuLink::new(ours, 1472, [0; WORD], Probing::new(1)).expect("a link");
    link.tell(Purpose::Hello);
    for packet in packets(input).take(200) {
        let _ = theirs.socket.send(packet);
        link.drain();
        drain(&mut link.inbox);
        let _ =
            link.send(&Header { count: 2000, ..Header::default() }, &[7; 2000]).and_then(|_| link.flush());
    }
}
