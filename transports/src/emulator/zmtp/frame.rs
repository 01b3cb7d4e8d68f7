//! The bytes of ZMTP 3.0 (ZeroMQ RFC 23), and the PING and PONG of 3.1 (RFC 37).

use std::io;

/// The flag of a frame that is not its message's last.
pub const MORE: u8 = 1;
/// The flag of a frame that is a command, and no part of a message.
pub const COMMAND: u8 = 4;
const LONG: u8 = 2;

/// What each side sends first: the signature, version 3.0 and the NULL mechanism.
pub const GREETING: [u8; 64] = {
    let mut bytes = [0; 64];
    bytes.split_at_mut(16).0.copy_from_slice(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL");
    bytes
};

pub const SOCKET_TYPE: &[u8] = b"Socket-Type";
/// The property by which this library knows its own sockets (Z2).
pub const ACCL_PEER: &[u8] = b"X-Accl-Peer";

/// One frame.
pub struct Frame<'a> {
    pub flags: u8,
    pub body: &'a [u8],
    /// Its length with flags and size.
    pub len: usize,
}

/// Checks as much of a greeting as has come, and says whether that is all of it.
pub fn greeted(bytes: &[u8]) -> io::Result<bool> {
    let differs = |at: usize| bytes.get(at).is_some_and(|&byte| byte != GREETING[at]);
    if differs(0) || differs(9) || bytes.get(10).is_some_and(|&major| major < 3) {
        Err(malformed("it does not speak ZeroMQ 4"))
    } else if (12..32).any(differs) {
        Err(malformed("it asks for a ZeroMQ security mechanism"))
    } else {
        Ok(bytes.len() >= GREETING.len())
    }
}

/// The frame at the start of `bytes`, if all of it is there.
pub fn parse(bytes: &[u8], limit: usize) -> io::Result<Option<Frame<'_>>> {
    let (flags, size, rest) = match bytes {
        [flags, size, rest @ ..] if flags & LONG == 0 => (*flags, u64::from(*size), rest),
        [flags, rest @ ..] if let Some((size, rest)) = rest.split_first_chunk() => {
            (*flags, u64::from_be_bytes(*size), rest)
        }
        _ => return Ok(None),
    };
    if size > limit as u64 {
        return Err(malformed(format!("a ZeroMQ frame of {size} bytes is over the limit")));
    }
    let len = bytes.len() - rest.len() + size as usize;
    Ok(rest.get(..size as usize).map(|body| Frame { flags, body, len }))
}

/// Appends a frame to `out`.
pub fn write(out: &mut Vec<u8>, flags: u8, body: &[u8]) {
    match u8::try_from(body.len()) {
        Ok(size) => out.extend([flags, size]),
        Err(_) => {
            out.push(flags | LONG);
            out.extend((body.len() as u64).to_be_bytes());
        }
    }
    out.extend_from_slice(body);
}

/// The body of a command.
pub fn command(name: &[u8], data: &[u8]) -> Vec<u8> {
    [&[name.len() as u8], name, data].concat()
}

/// A name after its one-byte length, and what follows: a command's, or a property's.
pub fn split_name(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.split_first()?;
    rest.split_at_checked(usize::from(*len))
}

/// The body of the READY command of a socket of this type.
pub fn ready(socket_type: &str) -> Vec<u8> {
    let property =
        |name, value: &str| command(name, &[&(value.len() as u32).to_be_bytes(), value.as_bytes()].concat());
    command(b"READY", &[property(SOCKET_TYPE, socket_type), property(ACCL_PEER, "")].concat())
}

/// The value of one of the properties of a READY command.
pub fn property<'a>(mut properties: &'a [u8], wanted: &[u8]) -> Option<&'a [u8]> {
    loop {
        let (name, rest) = split_name(properties)?;
        let (len, rest) = rest.split_first_chunk()?;
        let value;
        (value, properties) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
        if name.eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
    }
}

pub fn malformed(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}
