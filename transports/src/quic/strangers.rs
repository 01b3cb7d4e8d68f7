//! Whatever is not a rank of the cluster: dropped, logged and never answered (K3).

use crate::dropped::Dropped;
use crate::udp::port::Port;
use crate::{Watch, sys};

/// The most reads in one call, so that a flood cannot occupy the caller.
const READS: usize = 16;

/// The receive buffer that strangers can fill.
const BUFFER: usize = 16 << 10;

pub(super) struct Strangers {
    /// The socket that gets what no peer's socket does.
    port: Port,
    pub dropped: Dropped,
}

impl Strangers {
    pub fn new(port: Port) -> std::io::Result<Self> {
        port.socket.set_recv_buffer_size(BUFFER)?;
        Ok(Self { port, dropped: Dropped::default() })
    }

    pub fn drain(&mut self) {
        for _ in 0..READS {
            let Ok(arrival) = sys::receive_datagrams(&*self.port.socket, &mut []) else { return };
            if let Some(source) = arrival.source {
                self.dropped.log(format_args!("a datagram from {source}, which is no rank"));
            }
        }
    }

    pub fn watch(&self, watch: &mut Watch) {
        watch.readable(&self.port.socket);
    }
}
