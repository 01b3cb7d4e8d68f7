//! Large allocations, whose failure must be an error: Rust's own answer is to end the process.

use crate::links::LinkError;

/// Makes `bytes` `len` long, with zeros for what is added.
#[inline]
pub fn resize(bytes: &mut Vec<u8>, len: usize) -> Result<(), LinkError> {
    reserve(bytes, len)?;
    bytes.resize(len, 0);
    Ok(())
}

/// Gives `bytes` room to become `len` long.
#[inline]
pub fn reserve(bytes: &mut Vec<u8>, len: usize) -> Result<(), LinkError> {
    bytes.try_reserve(len.saturating_sub(bytes.len())).map_err(|_| shortage(len))
}

/// Checks that `len` more bytes could be allocated.
#[cold]
pub(crate) fn check_room(len: usize) -> Result<(), LinkError> {
    let mut trial = Vec::new();
    reserve(&mut trial, len)?;
    // The compiler takes an allocation that is not used to succeed.
    std::hint::black_box(trial);
    Ok(())
}

#[cold]
fn shortage(len: usize) -> LinkError {
    LinkError::Limit(format!(
        "this rank cannot allocate {len} more bytes; it has reached `ulimit -v` or `ulimit -d`, or its host is \
         out of memory"
    ))
}
