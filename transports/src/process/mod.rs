//! Being a guest in the program's process: its forks, its descriptors and its signals.
//!
//! Every descriptor that the library keeps is a [`Descriptor`], and every thread starts in [`spawn`].
//! Whatever a forked child must leave alone remembers its [`Origin`].

mod descriptor;
mod fork;
mod lock;
mod signal;
mod thread;

pub use descriptor::{Descriptor, is_out_of_descriptors};
pub use fork::Origin;
pub use lock::{Mutex, MutexGuard, RawMutex};
pub use signal::SignalThread;
pub use thread::spawn;

pub use crate::sys::at_exit;
