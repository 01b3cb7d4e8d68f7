//! Running tcpdump or tshark on the second of two hosts.

use std::net::UdpSocket;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use accl_testbed::{Host, tool};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::{NamedTempFile, TempPath};

pub struct Sniffer {
    process: Process,
    file: TempPath,
    /// From the first host to the second. What it sends is also traffic that is not ACCL.
    marker: UdpSocket,
    _listener: UdpSocket,
}

struct Process(Child);

impl Sniffer {
    /// Starts `command`, and returns once it captures.
    pub fn start(hosts: &[Host; 2], command: &str) -> Self {
        let (program, arguments) = command.split_once(' ').unwrap();
        let flags = if program == "tcpdump" { "-U -Z root --immediate-mode -s 20000 -B 65536" } else { "-q" };
        let (output, file) = NamedTempFile::new().unwrap().into_parts();
        let mut command = tool(program);
        command.args(format!("{arguments} {flags} -w -").split(' ')).stdout(output).stderr(Stdio::null());
        let process = Process(hosts[1].enter(|| command.spawn()).unwrap());
        let [marker, listener] =
            hosts.each_ref().map(|host| host.enter(|| UdpSocket::bind((host.ip, 0))).unwrap());
        marker.connect(listener.local_addr().unwrap()).unwrap();
        let mut sniffer = Self { process, file, marker, _listener: listener };
        sniffer.mark(b"the capture has begun");
        sniffer
    }

    /// Stops once all that was sent is in the file.
    pub fn finish(mut self) -> TempPath {
        self.mark(b"the capture is over");
        self.file
    }

    fn mark(&mut self, text: &[u8]) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while memchr::memmem::find(&std::fs::read(&self.file).unwrap(), text).is_none() {
            assert!(Instant::now() < deadline && self.process.0.try_wait().unwrap().is_none(), "no capture");
            self.marker.send(text).unwrap();
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
            self.0.wait().unwrap();
        }
    }
}
