//! Reaching the other ranks, and then passing on what they put in this rank's streams.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use accl_peer::cluster::TransportKind;
use accl_peer::{Listener, RankKind};
use accl_transports::rdma::ENDPOINT_BYTES;

use crate::device::Device;
use crate::{Config, Error};

/// How often the endpoint of an FPGA is looked for.
const LOOK: Duration = Duration::from_millis(10);

pub fn run(device: &Device, mut listener: Listener) -> Result<(), Error> {
    if matches!(device.config.cluster.transport, TransportKind::Roce | TransportKind::Verbs) {
        exchange_endpoints(&device.config, &mut listener)?;
    }
    let world = listener.connect()?;
    tracing::info!("rank {} has reached every rank", world.rank());
    device.lock().world = Some(world.clone());
    device.changed.notify_all();
    loop {
        let ready = world.ready_stream(Duration::MAX);
        let mut state = device.lock();
        state.collect_streams()?;
        // The program may need nothing more from that rank, so only a call that does will fail.
        state.stream_failure = ready.err();
        device.changed.notify_all();
        if state.stream_failure.is_some() {
            return Ok(());
        }
    }
}

/// Upstream's driver has no way to pass RDMA endpoints (Q6) through an emulator, so files carry them.
fn exchange_endpoints(config: &Config, listener: &mut Listener) -> Result<(), Error> {
    let (own, ranks) = (config.rank, &config.cluster.ranks);
    let fpgas = (0..ranks.len()).filter(|&rank| ranks[rank].kind == RankKind::Fpga);
    let path = |from: usize, to: usize| match &config.endpoints {
        Some(folder) => Ok(folder.join(format!("{from}-to-{to}"))),
        None => {
            Err(Error::Refused("over RDMA an FPGA's host must exchange endpoints: give --endpoints".into()))
        }
    };
    let failed = |path: &Path, error| Error::Failed(format!("rank {own}: {}: {error}", path.display()));
    for fpga in fpgas.clone() {
        let (path, endpoint) = (path(own, fpga)?, listener.export_endpoint(fpga)?);
        // The file appears whole or not at all.
        let part = path.with_extension("part");
        fs::write(&part, endpoint)
            .and_then(|()| fs::rename(&part, &path))
            .map_err(|error| failed(&path, error))?;
    }
    let deadline = Instant::now() + config.cluster.timeout;
    for fpga in fpgas {
        let path = path(fpga, own)?;
        listener
            .import_endpoint(fpga, &take_endpoint(&path, deadline).map_err(|error| failed(&path, error))?)?;
    }
    Ok(())
}

/// Waits for the file, and removes it so that a later run cannot use it.
fn take_endpoint(path: &Path, deadline: Instant) -> io::Result<Vec<u8>> {
    while !fs::metadata(path).is_ok_and(|file| file.len() == ENDPOINT_BYTES as u64) {
        if Instant::now() >= deadline {
            return Err(io::Error::other(format!(
                "no endpoint of {ENDPOINT_BYTES} bytes appeared there in time"
            )));
        }
        std::thread::sleep(LOOK);
    }
    let endpoint = fs::read(path)?;
    fs::remove_file(path).map(|()| endpoint)
}
