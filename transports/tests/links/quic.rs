//! What is particular to `quic`: credentials, strangers, and peers that pause or vanish.

use std::sync::LazyLock;

use accl_transports::quic::{self, Credentials};
use accl_transports::{Listening, Network, StartError};

static OURS: LazyLock<Credentials> = LazyLock::new(fresh);

pub fn listen(network: &Network) -> Result<Box<dyn Listening>, StartError> {
    quic::listen(network, &OURS)
}

fn fresh() -> Credentials {
    Credentials::parse(Credentials::generate().unwrap().as_bytes()).unwrap()
}
