//! The system's libzmq, loaded at run time so that a build does not need it.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::LazyLock;

use libloading::{Library, Symbol};

use crate::rig::PATIENCE;

// From zmq.h.
pub const REQ: c_int = 3;
pub const DEALER: c_int = 5;
pub const SUB: c_int = 2;
pub const XPUB: c_int = 9;
const SUBSCRIBE: c_int = 6;
const LINGER: c_int = 17;
const RCVTIMEO: c_int = 27;
const SNDMORE: c_int = 2;

type Handle = *mut c_void;

pub fn library() -> &'static Result<Library, libloading::Error> {
    // SAFETY: loading libzmq runs only its own static constructors.
    static LIBRARY: LazyLock<Result<Library, libloading::Error>> =
        LazyLock::new(|| unsafe { Library::new("libzmq.so.5") });
    &LIBRARY
}

/// Calls a function of libzmq, given each argument with its type.
macro_rules! call {
    ($name:ident($($value:expr => $type:ty),*) -> $result:ty) => {{
        let (library, name) = (library().as_ref().unwrap(), stringify!($name).as_bytes());
        // SAFETY: each use has the types of zmq.h, and passes live handles, and buffers with their lengths.
        unsafe {
            let function: Symbol<unsafe extern "C" fn($($type),*) -> $result> = library.get(name).unwrap();
            function($($value),*)
        }
    }};
}

/// A socket, in a context of its own.
pub struct Socket {
    context: Handle,
    socket: Handle,
}

impl Socket {
    pub fn connect(kind: c_int, port: u16) -> Self {
        let (this, address) = (Self::new(kind), address(port));
        assert_eq!(call!(zmq_connect(this.socket => Handle, address.as_ptr() => *const c_char) -> c_int), 0);
        this
    }

    pub fn bind(kind: c_int, port: u16) -> Self {
        let (this, address) = (Self::new(kind), address(port));
        assert_eq!(call!(zmq_bind(this.socket => Handle, address.as_ptr() => *const c_char) -> c_int), 0);
        this
    }

    pub fn subscribe(&self, topic: &str) {
        self.set(SUBSCRIBE, topic.as_bytes());
    }

    pub fn set_patience(&self, milliseconds: c_int) {
        self.set(RCVTIMEO, &milliseconds.to_ne_bytes());
    }

    pub fn send(&self, frames: &[&[u8]]) {
        for (index, frame) in frames.iter().enumerate() {
            let (bytes, len, flags) =
                (frame.as_ptr(), frame.len(), if index + 1 < frames.len() { SNDMORE } else { 0 });
            let sent = call!(zmq_send(self.socket => Handle, bytes => *const u8, len => usize, flags => c_int) -> c_int);
            assert_eq!(sent as usize, len);
        }
    }

    /// The next frame, unless patience runs out.
    pub fn receive(&self) -> Option<Vec<u8>> {
        let mut frame = vec![0; 1 << 20];
        let (bytes, room) = (frame.as_mut_ptr(), frame.len());
        let len =
            call!(zmq_recv(self.socket => Handle, bytes => *mut u8, room => usize, 0 => c_int) -> c_int);
        Some(frame[..usize::try_from(len).ok()?].to_vec())
    }

    fn new(kind: c_int) -> Self {
        let context = call!(zmq_ctx_new() -> Handle);
        let this = Self { context, socket: call!(zmq_socket(context => Handle, kind => c_int) -> Handle) };
        this.set(LINGER, &[0; size_of::<c_int>()]);
        this.set_patience(PATIENCE.as_millis() as c_int);
        this
    }

    fn set(&self, option: c_int, value: &[u8]) {
        let (socket, bytes, len) = (self.socket, value.as_ptr(), value.len());
        assert_eq!(
            call!(zmq_setsockopt(socket => Handle, option => c_int, bytes => *const u8, len => usize) -> c_int),
            0
        );
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        call!(zmq_close(self.socket => Handle) -> c_int);
        call!(zmq_ctx_term(self.context => Handle) -> c_int);
    }
}

fn address(port: u16) -> CString {
    CString::new(format!("tcp://127.0.0.1:{port}")).unwrap()
}
