//! Being a guest in the program's process: its forks, its descriptors and its signals.
//!
//! Every descriptor that the library keeps is a [`Descriptor`], and every thread starts in [`spawn`].
//! Whatever a forked child must leave alone remembers its [`Origin`].

mod descriptor;
mod fork;
mod thread;

pub use descriptor::{Descriptor, is_out_of_descriptors};
pub use fork::Origin;
pub use thread::spawn;
