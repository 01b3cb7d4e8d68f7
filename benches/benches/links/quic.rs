//! A stream of messages between two CPU ranks over QUIC, against one stream of the async quinn crate.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;

use accl_peer::cluster::{Cluster, TransportKind};
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, Taken};
use accl_protocol::settings::RankKind;
use accl_transports::Network;
use accl_transports::quic::{self, Credentials};
use quinn::congestion::CubicConfig;
use quinn::crypto::rustls::QuicClientConfig;
use quinn::rustls::pki_types::PrivateKeyDer;
use quinn::rustls::{self, RootCertStore};
use quinn::{ClientConfig, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig};
use tokio::runtime::{Builder, Runtime};

use crate::pingpong::both;
use crate::{Part, fpga, pin};

/// The payload of a round, which ends when the receiver says that it has it all.
pub const ROUND_BYTES: usize = 64 << 20;

/// The bare stream's largest datagram, and its windows.
const DATAGRAM: u32 = 65_507;
const WINDOW: u32 = 2 << 20;

/// Through the blocking API, whose every send ends with a system call.
pub fn library(bytes: usize) -> [Part; 2] {
    let cluster = Cluster::local(2, TransportKind::Quic).unwrap();
    both(|rank| accl_peer::join(&cluster, rank).unwrap()).map(|(rank, world)| -> Part {
        let mut data = vec![1f32; bytes / 4];
        Box::new(move || {
            for _ in 0..ROUND_BYTES / bytes {
                match rank {
                    0 => world.send(&data[..], 1, 0).unwrap(),
                    _ => _ = world.recv(&mut data[..], 0, 0).unwrap(),
                }
            }
            world.barrier().unwrap();
        })
    })
}

/// Through the transport alone, with one flush at the end.
pub fn link(bytes: usize) -> [Part; 2] {
    let cluster = Cluster::local(2, TransportKind::Quic).unwrap();
    let credentials = Credentials::load(cluster.credentials.as_ref().unwrap().path()).unwrap();
    let mut network = fpga::network([0, 1].map(|rank| cluster.ranks[rank].address));
    network.members[1].kind = RankKind::Cpu;
    let start = |local| quic::listen(&Network { local, ..network.clone() }, &credentials).unwrap();
    both(|rank| start(rank).connect().unwrap()).map(|(rank, mut links)| -> Part {
        let (other, mut data) = (1 - rank, vec![1; bytes]);
        Box::new(move || {
            for (sender, count, len) in [(0, ROUND_BYTES / bytes, bytes), (1, 1, 0)] {
                let header = Header { count: len as u32, ..Header::default() };
                for _ in 0..count {
                    if rank == sender {
                        while links.send(other, &header, &data[..len], Hint::default()).unwrap() != Taken::All
                        {
                        }
                        continue;
                    }
                    while links.header(other).unwrap().is_none() {
                        links.progress();
                    }
                    let mut at = 0;
                    while at < len {
                        at += links.read(other, &mut data[at..]).unwrap();
                    }
                }
                while !links.flush(other).unwrap() {}
            }
        })
    })
}

/// Each end has a runtime with one worker, on a core of its own.
pub fn bare(bytes: usize) -> [Part; 2] {
    let runtimes = [0, 1].map(|core| {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(1).on_thread_start(move || pin(core)).enable_all().build().unwrap()
    });
    let [client, server] = endpoints(&runtimes);
    let address = server.local_addr().unwrap();
    let accepted = runtimes[1].spawn(async move { server.accept().await.unwrap().await.unwrap() });
    let dialled = runtimes[0].block_on(async { client.connect(address, "bare").unwrap().await.unwrap() });
    let accepted = runtimes[1].block_on(accepted).unwrap();
    let [first, second] = runtimes;
    [(true, first, dialled), (false, second, accepted)].map(|(sending, runtime, connection)| -> Part {
        Box::new(move || {
            let (connection, mut data) = (connection.clone(), vec![1; bytes]);
            let round = runtime.spawn(async move {
                let streams = if sending { connection.open_bi().await } else { connection.accept_bi().await };
                let (mut out, mut incoming) = streams.unwrap();
                for _ in 0..ROUND_BYTES / bytes {
                    match sending {
                        true => out.write_all(&data).await.unwrap(),
                        false => incoming.read_exact(&mut data).await.unwrap(),
                    }
                }
                out.finish().unwrap();
                incoming.read_to_end(0).await.unwrap();
            });
            runtime.block_on(round).unwrap();
        })
    })
}

/// A client and a server with the transport's cipher, datagrams as large as the route takes, and ample windows.
fn endpoints(runtimes: &[Runtime; 2]) -> [Endpoint; 2] {
    let loopback = SocketAddr::from(([127, 0, 0, 1], 0));
    let probe = UdpSocket::bind(loopback).unwrap();
    probe.connect(probe.local_addr().unwrap()).unwrap();
    let datagram = (rustix::net::sockopt::ip_mtu(&probe).unwrap() - 28).min(DATAGRAM) as u16;
    let (mut transport, mut cubic) = (TransportConfig::default(), CubicConfig::default());
    cubic.initial_window(10 * u64::from(datagram));
    transport
        .initial_mtu(datagram)
        .mtu_discovery_config(None)
        // quinn puts ten datagrams in a send, which must fit 64 KiB.
        .enable_segmentation_offload(datagram <= 6550)
        .stream_receive_window(WINDOW.into())
        .send_window(WINDOW.into())
        .congestion_controller_factory(Arc::new(cubic));
    let transport = Arc::new(transport);

    let issued = rcgen::generate_simple_self_signed(["bare".into()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
    let mut server = ServerConfig::with_single_cert(vec![issued.cert.der().clone()], key).unwrap();
    server.transport_config(transport.clone());
    let mut roots = RootCertStore::empty();
    roots.add(issued.cert.der().clone()).unwrap();
    #[allow(deprecated, reason = "it is the provider that the transport uses")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.cipher_suites = vec![rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    let tls =
        rustls::ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let tls = tls.unwrap().with_root_certificates(roots).with_no_client_auth();
    let mut client = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
    client.transport_config(transport);

    runtimes.each_ref().map(|runtime| {
        let (_inside, socket) = (runtime.enter(), UdpSocket::bind(loopback).unwrap());
        socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20).unwrap();
        let mut config = EndpointConfig::default();
        config.max_udp_payload_size(datagram).unwrap();
        let mut endpoint =
            Endpoint::new(config, Some(server.clone()), socket, Arc::new(TokioRuntime)).unwrap();
        endpoint.set_default_client_config(client.clone());
        endpoint
    })
}
