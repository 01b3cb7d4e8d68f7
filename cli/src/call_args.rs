//! The calls and reductions that a command line can describe.

use accl_peer::cluster::values::{choice, choice_if};
use accl_peer::{Function, Op};

/// Reads the name of a call that needs no layout.
pub fn op(text: &str) -> Result<Op, String> {
    let name = text.replace('-', "_");
    match choice::<Op>(&name) {
        Ok(op) if op.is_varied() => Err(format!(
            "only a program can give {op} its blocks; for blocks of one length, use {}",
            op.even()
        )),
        _ => choice_if(&name, |op: &Op| !op.is_varied()),
    }
}

/// Reads the name of a built-in reduction.
pub fn function(text: &str) -> Result<Function, String> {
    choice_if(text, |function: &Function| !function.is_custom())
}
