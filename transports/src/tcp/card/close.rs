//! Closing a connection to a card so that neither a FIN nor a reset reaches it (N5, N7).

use std::net::TcpStream;
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::time::{Duration, Instant};

use socket2::SockRef;

use crate::process::Descriptor;
use crate::route::patience;
use crate::sys;

/// How long a card's connections outlast its last acknowledgement. It may send that twice, and the kernel
/// would answer the second with a reset.
pub(in crate::tcp) const LAST_ACKS: Duration = Duration::from_millis(100);

/// How long a process that exits without closing waits for the cards' acknowledgements.
const EXIT_LIMIT: Duration = Duration::from_secs(5);

/// Every connection to a card, made by this process or inherited: a forked child has the list too.
static OPEN: Mutex<Vec<Weak<Descriptor<TcpStream>>>> = Mutex::new(Vec::new());

/// Sees to it that `socket` closes in silence even if the program exits with its rank open.
pub(super) fn guard(socket: &Arc<Descriptor<TcpStream>>) {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| sys::at_exit(silence_all));
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.retain(|socket| socket.strong_count() > 0);
    open.push(Arc::downgrade(socket));
}

extern "C" fn silence_all() {
    // In a forked child the lock may be held for good.
    let Ok(open) = OPEN.try_lock() else { return };
    let own = open.iter().filter_map(Weak::upgrade).filter(|socket| !socket.is_inherited());
    let sockets: Vec<_> = own.filter(|socket| !is_on_loopback(socket)).collect();
    if sockets.is_empty() {
        return;
    }
    let began = Instant::now();
    while began.elapsed() < EXIT_LIMIT && sockets.iter().any(|socket| sys::is_owing(socket, 0)) {
        std::thread::sleep(patience(began.elapsed()));
    }
    std::thread::sleep(LAST_ACKS);
    sockets.iter().for_each(|socket| _ = silence(socket));
}

/// Readies `socket` to be dropped, and says whether that will be silent. Either way it leaves no `TIME_WAIT`.
///
/// The reset of a socket that is bound to `lo` never leaves the host. Binding needs no privilege since Linux 5.7.
pub(super) fn silence(socket: &TcpStream) -> bool {
    // No card is on loopback, and a program there would get the reset. It gets a FIN.
    if is_on_loopback(socket) {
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

fn is_on_loopback(socket: &TcpStream) -> bool {
    socket.local_addr().is_ok_and(|own| own.ip().is_loopback())
}
