//! A job as a timeline, in the JSON trace format that Perfetto and Chromium open.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, VecDeque};
use std::io::{self, Write};

use accl_peer::record::{MessageEntry, Record};
use accl_protocol::Node;
use serde::Serialize;

use super::{Job, time};

/// The tracks of a rank's messages. Its calls have the ones after them.
const SENT: usize = 1;
const RECEIVED: usize = 2;

/// A message in its rank's record: the rank, and its place there.
type Sighting = (Node, usize);

/// One event. Each rank is a process, and each of its tracks a thread.
#[derive(Serialize)]
struct Event<'a, A> {
    name: &'a str,
    cat: &'a str,
    ph: char,
    pid: Node,
    tid: usize,
    /// Microseconds.
    ts: f64,
    dur: f64,
    /// Joins the two ends of an arrow.
    #[serde(skip_serializing_if = "Option::is_none")]
    bind_id: Option<usize>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    flow_out: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    flow_in: bool,
    args: A,
}

impl Job {
    /// Writes every call and message, and returns how many messages were seen at both ends.
    pub fn write_timeline(&self, out: &mut dyn Write) -> io::Result<usize> {
        let pairs = self.matches();
        let shifts = self.shifts(&pairs);
        let arrows: HashMap<Sighting, usize> =
            pairs.iter().zip(1..).flat_map(|(ends, id)| ends.map(|end| (end, id))).collect();
        let firsts = self.records().flat_map(|record| {
            let (call, message) = (record.calls.first(), record.messages.first());
            let times =
                call.map(|call| call.start_ns).into_iter().chain(message.map(|message| message.time_ns));
            times.map(|first| time(record, first) + shifts[&record.rank])
        });
        let origin = firsts.min().unwrap_or_default();
        out.write_all(b"{\"displayTimeUnit\":\"ns\",\"traceEvents\":[")?;
        let mut events = Events { out, first: true };
        for record in self.records() {
            let micros =
                |nanoseconds| (time(record, nanoseconds) + shifts[&record.rank] - origin) as f64 / 1e3;
            events.name("process_name", record.rank, 0, &format!("rank {}", record.rank))?;
            events.name("thread_name", record.rank, SENT, "sent")?;
            events.name("thread_name", record.rank, RECEIVED, "received")?;
            events.calls(record, micros)?;
            for (index, message) in record.messages.iter().enumerate() {
                let (sent, bind_id) =
                    (message.from == record.rank, arrows.get(&(record.rank, index)).copied());
                let name = match sent {
                    true => format!("{} to rank {}", message.kind, message.to),
                    false => format!("{} from rank {}", message.kind, message.from),
                };
                events.push(Event {
                    bind_id,
                    flow_out: sent && bind_id.is_some(),
                    flow_in: !sent && bind_id.is_some(),
                    ..Event::slice(
                        &name,
                        "message",
                        (record.rank, if sent { SENT } else { RECEIVED }),
                        micros(message.time_ns),
                        message,
                    )
                })?;
            }
        }
        out.write_all(b"\n]}\n")?;
        Ok(pairs.len())
    }

    /// Pairs each send with its arrival, by source, destination, tag and sequence number. The
    /// communicator, the call's serial and the message's kind tell equal numbers apart.
    fn matches(&self) -> Vec<[Sighting; 2]> {
        fn key(message: &MessageEntry) -> impl Eq + std::hash::Hash {
            (
                message.from,
                message.to,
                message.tag,
                message.seqn,
                &message.context,
                message.serial,
                &message.kind,
            )
        }
        let sightings = || {
            self.records().flat_map(|record| {
                record.messages.iter().enumerate().map(|(index, message)| ((record.rank, index), message))
            })
        };
        let mut unmatched = HashMap::<_, VecDeque<Sighting>>::new();
        for (sighting, message) in sightings().filter(|((rank, _), message)| message.from == *rank) {
            unmatched.entry(key(message)).or_insert_with(|| VecDeque::with_capacity(1)).push_back(sighting);
        }
        let arrivals = sightings().filter(|((rank, _), message)| message.from != *rank);
        arrivals
            .filter_map(|(arrival, message)| Some([unmatched.get_mut(&key(message))?.pop_front()?, arrival]))
            .collect()
    }

    /// What to add to each rank's times so that no message arrives before it was sent, since the
    /// clocks of hosts differ. Times that are not exact say too little for that.
    fn shifts(&self, pairs: &[[Sighting; 2]]) -> BTreeMap<Node, i128> {
        let when =
            |(rank, index): Sighting| time(&self.records[&rank], self.records[&rank].messages[index].time_ns);
        let mut quickest = BTreeMap::new();
        let exact = self.records().all(|record| record.exact);
        for &[send, arrival] in pairs.iter().filter(|_| exact) {
            let least = quickest.entry((send.0, arrival.0)).or_insert(i128::MAX);
            *least = (when(arrival) - when(send)).min(*least);
        }
        let mut shifts: BTreeMap<Node, i128> = self.records.keys().map(|&rank| (rank, 0)).collect();
        // Clocks that drift may allow no answer, so the passes are counted.
        for _ in 0..self.records.len().min(64) {
            for (&(from, to), &latency) in &quickest {
                shifts.insert(to, shifts[&to].max(shifts[&from] - latency));
            }
        }
        shifts
    }
}

struct Events<'a> {
    out: &'a mut dyn Write,
    first: bool,
}

impl Events<'_> {
    /// Slices on one track must not overlap, so calls that run side by side get a track each.
    fn calls(&mut self, record: &Record, micros: impl Fn(u64) -> f64) -> io::Result<()> {
        let (mut busy, mut free) = (BinaryHeap::<Reverse<(u64, usize)>>::new(), BinaryHeap::new());
        for call in &record.calls {
            while let Some(&Reverse((_, track))) =
                busy.peek().filter(|Reverse((end, _))| *end <= call.start_ns)
            {
                busy.pop();
                free.push(Reverse(track));
            }
            let fresh = RECEIVED + 1 + busy.len() + free.len();
            let track = free.pop().map_or(fresh, |Reverse(track)| track);
            if track == fresh {
                self.name("thread_name", record.rank, track, "calls")?;
            }
            let end = call.end_ns.unwrap_or(record.written_ns).max(call.start_ns);
            busy.push(Reverse((end, track)));
            let slice = Event::slice(&call.call, "call", (record.rank, track), micros(call.start_ns), call);
            self.push(Event { dur: (end - call.start_ns) as f64 / 1e3, ..slice })?;
        }
        Ok(())
    }

    fn name(&mut self, what: &str, rank: Node, track: usize, name: &str) -> io::Result<()> {
        let slice = Event::slice(what, "__metadata", (rank, track), 0.0, BTreeMap::from([("name", name)]));
        self.push(Event { ph: 'M', ..slice })
    }

    fn push(&mut self, event: Event<'_, impl Serialize>) -> io::Result<()> {
        let mut line = Vec::with_capacity(512);
        line.extend_from_slice(if std::mem::take(&mut self.first) { b"\n" } else { b",\n" });
        serde_json::to_writer(&mut line, &event)?;
        self.out.write_all(&line)
    }
}

impl<'a, A> Event<'a, A> {
    /// Process and thread 0 are the kernel's to Perfetto, and a thread belongs to one process.
    fn slice(name: &'a str, cat: &'a str, (rank, track): (Node, usize), ts: f64, args: A) -> Self {
        let (pid, tid) = (rank + 1, track * super::MAX_RANKS + rank + 1);
        Self {
            name,
            cat,
            ph: 'X',
            pid,
            tid,
            ts,
            dur: 0.0,
            bind_id: None,
            flow_out: false,
            flow_in: false,
            args,
        }
    }
}
