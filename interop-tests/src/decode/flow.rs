//! Cutting the bytes of one direction of a link into messages, and finding them again after a loss.

use accl_protocol::header::{Header, HeaderError, WORD};
use accl_protocol::settings::RankKind;
use accl_transports::wire::Greeting;

use super::event::{Link, Message, Transport, What};
use super::guess::{self, Framing};
use super::packet::Span;
use super::report::Report;
use super::rules::{self, Breach, Shape};

/// How much is kept of a greeting or a notice.
const TEXT_BYTES: usize = 4096;

pub struct Flow {
    pub link: Link,
    pub framing: Option<Framing>,
    /// Whether it is known to be ACCL. Nothing is said of other flows.
    pub ours: bool,
    place: Place,
    /// The start of the current header, and then of its payload.
    kept: Vec<u8>,
    /// Whether the current message was found by its looks alone, and may yet prove to be other data.
    guessed: bool,
    /// Bytes passed over since the place was lost.
    skipped: u64,
    /// The last packet before which the capture may lack messages.
    sure_from: u64,
    /// Whether it has been said that offload hides the packets.
    warned: bool,
}

#[derive(Clone, Copy)]
enum Place {
    Header,
    Payload {
        header: Header,
        left: usize,
    },
    /// Somewhere in the bytes: they are searched for a header.
    Adrift,
    /// It began as no ACCL link does.
    Foreign,
}

impl Flow {
    /// A flow whose start was not seen.
    pub fn new(link: Link, ours: bool) -> Self {
        let framing = match [link.from.kind, link.to.kind] {
            kinds if kinds.contains(&Some(RankKind::Fpga)) => Some(Framing::Fpga),
            [Some(_), Some(_)] => Some(Framing::Cpu),
            _ => None,
        };
        let (place, kept) = (Place::Adrift, Vec::new());
        Self { link, framing, ours, place, kept, guessed: false, skipped: 0, sure_from: 0, warned: false }
    }

    /// Notes that the next byte is the flow's first.
    pub fn start(&mut self) {
        self.place = Place::Header;
    }

    /// Whether it shows no sign of being ACCL, so that the order of its packets does not matter.
    pub fn is_unknown(&self) -> bool {
        !self.ours && matches!(self.place, Place::Adrift | Place::Foreign)
    }

    /// The header of the message that is under way.
    pub fn current(&self) -> Option<Header> {
        if let Place::Payload { header, .. } = self.place { Some(header) } else { None }
    }

    /// Whether the next byte should start a message.
    pub fn is_between(&self) -> bool {
        matches!(self.place, Place::Header) && self.kept.is_empty()
    }

    /// Takes the next packet, or the part of it that is new.
    pub fn feed(&mut self, mut bytes: Span<'_>, report: &mut Report<'_>) -> Shape {
        let mut shape = Shape { len: bytes.len, known: !self.guessed, ..Shape::default() };
        shape.message = self.current();
        while bytes.len > 0 {
            match self.place {
                Place::Foreign => break,
                Place::Adrift => {
                    let found = guess::find(bytes, self.framing, self.ours);
                    self.skipped += bytes.take(found.unwrap_or(bytes.len)).len as u64;
                    (self.guessed, shape.known) = (found.is_some(), false);
                    if found.is_some() {
                        self.place = Place::Header;
                    }
                }
                Place::Header => {
                    shape.joins |= bytes.len < shape.len;
                    self.read_header(&mut bytes, report);
                    if shape.message.is_none() {
                        shape.message = self.current();
                        shape.starts = true;
                    }
                    if self.current().is_some() {
                        shape.padding = self.read_payload(&mut bytes, report);
                    }
                }
                Place::Payload { .. } => shape.padding = self.read_payload(&mut bytes, report),
            }
        }
        (shape.open, shape.bare) = match self.place {
            Place::Header => (!self.kept.is_empty(), !self.kept.is_empty()),
            Place::Payload { header, left } => (true, left == header.payload_len()),
            Place::Adrift | Place::Foreign => return Shape { len: shape.len, ..Shape::default() },
        };
        shape.known &= self.ours && self.framing == Some(Framing::Fpga);
        shape
    }

    /// Starts a message whose header did not come through [`feed`](Self::feed).
    pub fn begin(&mut self, header: Header, report: &mut Report<'_>) {
        self.place = Place::Payload { header, left: header.payload_len() };
        self.read_payload(&mut Span::whole(&[]), report);
    }

    /// Gives up the current message, since an unknown number of bytes is missing.
    pub fn lose(&mut self, report: &mut Report<'_>) {
        match std::mem::replace(&mut self.place, Place::Adrift) {
            Place::Payload { header, left } if !self.guessed => self.deliver(header, left, report),
            Place::Header => self.skipped += self.kept.len() as u64,
            Place::Foreign => self.place = Place::Foreign,
            _ => {}
        }
        self.kept.clear();
    }

    /// Notes that the capture lacks bytes here, so that a gap in the sequence numbers is no news.
    pub fn excuse(&mut self, report: &Report<'_>) {
        self.sure_from = report.now.packet + 1;
    }

    /// Ends the flow.
    pub fn finish(&mut self, report: &mut Report<'_>) {
        self.lose(report);
        self.own_up(report);
    }

    pub fn fault(&self, (rule, text): Breach, report: &mut Report<'_>) {
        if self.ours {
            report.fault(&self.link, rule, &text);
        }
    }

    pub fn note(&self, text: &str, report: &mut Report<'_>) {
        if self.ours {
            report.note(&self.link, text);
        }
    }

    /// Reports the packet rule that `shape` breaks, unless `offloaded` says that the wire may have shown otherwise.
    pub fn judge(&mut self, shape: Shape, offloaded: impl FnOnce(&str) -> bool, report: &mut Report<'_>) {
        match shape.breach(self.link.transport).filter(|_| self.link.to.kind != Some(RankKind::Cpu)) {
            Some(breach) if !offloaded(breach.0) => self.fault(breach, report),
            Some((rule, text)) if !std::mem::replace(&mut self.warned, true) => {
                let text =
                    format!("{text}, which is offload or breaks {rule}; capture with offload off to tell");
                self.note(&text, report);
            }
            _ => {}
        }
    }

    /// Takes the greeting of a CPU rank (T7).
    pub fn greet(&mut self, greeting: &Greeting, report: &mut Report<'_>) {
        let (from, to, size) = (greeting.sender(), greeting.receiver(), greeting.size());
        (self.ours, self.guessed, self.framing) = (true, false, Some(Framing::Cpu));
        self.note(&format!("rank {from} of {size} greets rank {to}"), report);
        self.link.from.rank.get_or_insert(from);
        self.link.to.rank.get_or_insert(to);
    }

    /// Notes that the current message is no accident.
    pub fn confirm(&mut self, framing: Framing, report: &mut Report<'_>) {
        (self.ours, self.guessed) = (true, false);
        self.framing.get_or_insert(framing);
        self.own_up(report);
    }

    fn read_header(&mut self, bytes: &mut Span<'_>, report: &mut Report<'_>) {
        let part = bytes.take(WORD - self.kept.len());
        if !part.is_whole() {
            self.skipped += part.len as u64;
            self.excuse(report);
            return self.lose(report);
        }
        self.kept.extend_from_slice(part.seen);
        let Some(&word) = self.kept.first_chunk::<WORD>() else { return };
        self.kept.clear();
        if let Some(greeting) = Greeting::decode(&word) {
            return self.greet(&greeting, report);
        } else if self.guessed || !self.ours || self.framing.is_none() {
            match guess::header(&word) {
                Some((header, _)) if self.guessed && header.stamp.op == 0 => {
                    return self.place = Place::Payload { header, left: header.payload_len() };
                }
                Some((_, framing)) => self.confirm(framing, report),
                None if self.ours => {}
                None => return self.place = Place::Foreign,
            }
        }
        let header = Header::decode(&word).map_err(|error| {
            (if matches!(error, HeaderError::Stream(_)) { "H4" } else { "H1" }, error.to_string())
        });
        let framing = self.framing.unwrap_or(Framing::Fpga);
        match header.and_then(|header| rules::fatal(&header, framing).map_or(Ok(header), Err)) {
            Ok(header) => self.place = Place::Payload { header, left: header.payload_len() },
            Err(breach) => {
                self.fault(breach, report);
                self.skipped += WORD as u64;
                self.excuse(report);
                self.lose(report);
            }
        }
    }

    /// Returns how many bytes of padding followed the payload.
    fn read_payload(&mut self, bytes: &mut Span<'_>, report: &mut Report<'_>) -> usize {
        let Place::Payload { header, left } = &mut self.place else { return 0 };
        let (header, part) = (*header, bytes.take(*left));
        if self.kept.len() == header.payload_len() - *left {
            let wanted = if guess::is_text(header.kind) { TEXT_BYTES } else { 0 }.max(report.payload_bytes);
            self.kept.extend_from_slice(&part.seen[..part.seen.len().min(wanted - self.kept.len())]);
        }
        *left -= part.len;
        if *left > 0 {
            return 0;
        }
        let framing =
            self.framing.unwrap_or(if guess::is_text(header.kind) { Framing::Cpu } else { Framing::Fpga });
        let to_word = header.payload_len().wrapping_neg() % WORD;
        let padding = match (framing, self.link.transport) {
            (Framing::Cpu, _) => 0,
            (Framing::Fpga, Transport::Tcp) => guess::padding(*bytes, to_word),
            (Framing::Fpga, _) => to_word,
        };
        let padding = bytes.take(padding).len;
        // A guess stands if the message ends with its packet, or another follows.
        if self.guessed && bytes.len > 0 && guess::header(bytes.seen).is_none() {
            self.skipped += (WORD + header.payload_len()) as u64;
            self.lose(report);
            return 0;
        } else if self.guessed {
            self.confirm(framing, report);
        }
        self.deliver(header, 0, report);
        self.place = Place::Header;
        padding
    }

    fn deliver(&mut self, header: Header, lacks: usize, report: &mut Report<'_>) {
        let link = &self.link;
        report.emit(link, What::Message(Message { header, payload: &self.kept, lacks }));
        self.kept.clear();
        let gap = report.sequences.check(link, &header, report.now.packet, self.sure_from);
        let receiver = report.cluster.zip(link.to.rank).filter(|_| link.to.kind == Some(RankKind::Fpga));
        let segment = receiver.map(|(cluster, rank)| cluster.ranks[rank].max_segment_size);
        let flaw =
            (self.framing == Some(Framing::Fpga)).then(|| rules::with_fpga(&header, link.transport, segment));
        gap.into_iter().chain(flaw.flatten()).for_each(|breach| self.fault(breach, report));
        if self.framing == Some(Framing::Fpga) && link.transport != Transport::Roce {
            report.cards.message(link, &header, report.now);
        }
    }

    /// Says how many bytes were passed over.
    fn own_up(&mut self, report: &mut Report<'_>) {
        match std::mem::take(&mut self.skipped) {
            0 => {}
            skipped => self.note(&format!("passed over {skipped} bytes that follow no known header"), report),
        }
    }
}
