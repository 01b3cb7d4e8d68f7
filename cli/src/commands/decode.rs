//! `accl decode`: the messages in a capture or a trace.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::path::PathBuf;

use accl_interop::decode::{DISSECTOR, DecodeError, Event, MAX_PAYLOAD_BYTES, Options, What, decode};
use accl_peer::cluster::values::choice;
use accl_peer::cluster::{ClusterBuilder, TcpBuild, TransportKind};
use clap::builder::RangedU64ValueParser;

use crate::failure::Failure;

/// Show the messages in a capture or a trace, and the rules that they break
///
/// It reads pcap and pcapng files of any size, with ACCL over TCP, UDP or RoCE among other traffic.
/// QUIC is encrypted and cannot be decoded. The exit status is 1 if there is a fault or the file is cut short.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  accl decode job.pcap --cluster cluster.toml --tcp-build dram\n  \
    tcpdump -i eth0 -U -w - | accl decode - --faults\n  \
    accl decode interop-tests/traces/tcp-sendrecv-n2-f32-c2500-tag5-buf8k.json --json")]
pub struct Args {
    /// A pcap file, a pcapng file or a trace; - is standard input
    #[arg(value_name = "FILE", required_unless_present = "dissector")]
    path: Option<PathBuf>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Print faults and notes, and no messages
    #[arg(long)]
    faults: bool,
    /// How many bytes of each payload to show
    #[arg(long, value_name = "N", default_value_t = 16,
        value_parser = RangedU64ValueParser::<usize>::new().range(..=MAX_PAYLOAD_BYTES as u64))]
    bytes: usize,
    /// Name the ranks, and tell FPGAs from CPUs, by this cluster file or address list
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,
    /// Where the cards' TCP engine keeps received data: dram or bypass. It outranks the cluster file's tcp_build
    #[arg(long, value_name = "BUILD", value_parser = choice::<TcpBuild>)]
    tcp_build: Option<TcpBuild>,
    /// With an address list: the transport
    #[arg(long, value_name = "T", value_parser = choice::<TransportKind>, requires = "cluster")]
    transport: Option<TransportKind>,
    /// With an address list: the ranks that are CPUs, such as 2,3
    #[arg(long, value_name = "RANKS", value_delimiter = ',', requires = "cluster")]
    cpu_ranks: Option<Vec<usize>>,
    /// With an address list: the port of rank 0, from which the others count up
    #[arg(long, value_name = "PORT", requires = "cluster")]
    start_port: Option<u16>,
    /// Print the dissector for Wireshark, which is a Lua file
    #[arg(long, exclusive = true)]
    dissector: bool,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let Some(path) = args.path else {
        return io::stdout().write_all(DISSECTOR.as_bytes()).map_err(Failure::output);
    };
    let builder =
        ClusterBuilder::new().transport(args.transport).cpu_ranks(args.cpu_ranks).start_port(args.start_port);
    let cluster = args.cluster.map(|path| builder.load(path)).transpose()?;
    let (name, input): (_, Box<dyn Read>) = if path.as_os_str() == "-" {
        if io::stdin().is_terminal() {
            return Err(Failure::refused(
                "standard input is a terminal; pipe a capture into it, or name a file",
            ));
        }
        ("standard input".into(), Box::new(io::stdin().lock()))
    } else {
        let name = path.display().to_string();
        let file = File::open(&path).map_err(|error| Failure::refused(format!("{name}: {error}")))?;
        (name, Box::new(file))
    };

    let out = RefCell::new(BufWriter::with_capacity(64 << 10, io::stdout().lock()));
    let mut print = |event: &Event<'_>| match &mut *out.borrow_mut() {
        _ if args.faults && matches!(event.what, What::Message(_)) => Ok(()),
        out if args.json => serde_json::to_writer(&mut *out, event)
            .map_err(io::Error::from)
            .and_then(|()| out.write_all(b"\n")),
        out => writeln!(out, "{event}"),
    };
    let options = Options { cluster: cluster.as_ref(), tcp_build: args.tcp_build, payload_bytes: args.bytes };
    let decoded = decode(Prompt { input, out: &out }, options, &mut print);
    out.borrow_mut().flush().map_err(Failure::output)?;
    let summary = decoded.map_err(|error| match error {
        DecodeError::Input(reason) => Failure::refused(format!("{name}: {reason}")),
        DecodeError::Output(error) => Failure::output(error),
    })?;
    // If this fails, the status still tells.
    let _ = writeln!(io::stderr(), "{summary}");
    match summary.damage {
        Some(damage) => Err(Failure::failed(format!("{name}: after packet {}, {damage}", summary.packets))),
        None if summary.faults > 0 => Err(Failure::Reported(1)),
        None => Ok(()),
    }
}

/// Flushes the output before each wait for input, so that a live capture shows at once.
struct Prompt<'a, W> {
    input: Box<dyn Read>,
    out: &'a RefCell<W>,
}

impl<W: Write> Read for Prompt<'_, W> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.out.borrow_mut().flush()?;
        self.input.read(into)
    }
}
