//! Closing a connection to a card so that neither a FIN nor a reset reaches it (N5, N7).

use std::net::TcpStream;
use std::time::Duration;

use socket2::SockRef;

/// Readies `socket` to be dropped, and says whether that will be silent. Either way it leaves no `TIME_WAIT`.
///
/// The reset of a socket that is bound to `lo` never leaves the host. Binding needs no privilege since Linux 5.7.
pub(super) fn silence(socket: &TcpStream) -> bool {
    // No card is on loopback, and a program there would get the reset. It gets a FIN.
    if socket.peer_addr().is_ok_and(|peer| peer.ip().is_loopback()) {
        return true;
    }
    let socket = SockRef::from(socket);
    // An acknowledgement that is still owed goes first, or the card would repeat its segment and be reset.
    let _ = socket.set_tcp_quickack(true);
    // Only a privileged process may bind a socket a second time.
    let is_bound =
        socket.device().is_ok_and(|device| device.is_some()) || socket.bind_device(Some(b"lo")).is_ok();
    socket.set_linger(Some(Duration::ZERO)).is_ok() && is_bound
}
