//! Recording the packets that pass a host.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::Host;

/// A running capture of the Ethernet frames that one host sends and receives.
pub struct Capture {
    stop: Arc<AtomicBool>,
    recorder: JoinHandle<Vec<Vec<u8>>>,
}

impl Capture {
    /// Starts to record. Frames that come faster than they are read are missed, so check for gaps.
    pub fn start(host: &Host) -> Self {
        let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be());
        let socket = host.enter(|| Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol.into())));
        let mut socket = socket.expect("cannot open a packet socket");
        socket.set_read_timeout(Some(Duration::from_millis(20))).expect("cannot set a timeout");
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20)
            .or_else(|_| socket.set_recv_buffer_size(64 << 20))
            .expect("cannot size the capture's buffer");
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let recorder = thread::spawn(move || {
            let (mut frames, mut frame) = (Vec::new(), vec![0; 1 << 17]);
            loop {
                let last_look = stopped.load(Ordering::Acquire);
                match socket.read(&mut frame) {
                    Ok(len) => frames.push(frame[..len].to_vec()),
                    Err(_) if last_look => return frames,
                    Err(_) => {}
                }
            }
        });
        Self { stop, recorder }
    }

    /// Stops, and returns the frames in order.
    pub fn finish(self) -> Vec<Vec<u8>> {
        self.stop.store(true, Ordering::Release);
        self.recorder.join().expect("the capture failed")
    }
}
