//! The module `accl_peer._native`, which the Python package beside it gives names and documentation.
//!
//! The interpreter's lock is never held while the engine's is taken, since a reduction written in
//! Python takes them in the other order.
#![cfg(feature = "python")]

mod buffer;
mod call;
mod communicator;
mod error;
mod request;
mod startup;
mod wait;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;
    use tracing_subscriber::filter::LevelFilter;

    #[pymodule_export]
    use crate::{
        buffer::SharedBuffer,
        communicator::Handle,
        request::{Request, Status, wait_all, wait_any, wait_some},
        startup::{Cluster, Listener},
    };

    #[pymodule_export]
    const TAG_ANY: u32 = accl_peer::TAG_ANY;
    #[pymodule_export]
    const ANY_SOURCE: usize = accl_peer::ANY_SOURCE;

    /// Sends warnings, such as whom a long wait awaits, to standard error.
    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        let warnings = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN);
        // It fails only if the module has been initialised before.
        let _ = warnings.with_writer(std::io::stderr).without_time().try_init();
        Ok(())
    }
}
