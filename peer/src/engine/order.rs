//! The order in which one communicator's calls run.
//!
//! Calls fall into *lanes*: one for each peer and direction, and one for everything else. A lane's
//! calls run one at a time, as issued. Sends and receives in different lanes cannot take each other's
//! messages, so they run side by side, and two ranks that both receive first do not deadlock. In the
//! `firmware` family collectives share sequence numbers with them, and so run alone.
//! On the matched channel, receives are in no lane, and sends do not wait for collectives.
//! Calls that take from streams do so in the order issued, and so do calls that add to them.

use accl_protocol::call::{Call, Op};
use accl_protocol::group::Channel;
use accl_protocol::roster::Roster;
use accl_protocol::settings::Family;

#[derive(Debug)]
pub(super) struct Order {
    lanes: Vec<Counts>,
    /// All lanes but the first, together.
    pairs: Counts,
    /// The calls with a stream as input, and those with one as output.
    streams: [Counts; 2],
    collectives_run_alone: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    issued: u64,
    finished: u64,
}

/// A call's place in the order.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    pub lane: Option<usize>,
    /// Whether collectives that run alone wait for it.
    paired: bool,
    /// The calls before it in its lane.
    number: u64,
    /// The calls before it that are of the other sort, if it must wait for those.
    others: u64,
    /// The calls before it that take from streams, and that add to them, if it does.
    streams: [Option<u64>; 2],
}

impl Order {
    pub fn new(roster: &Roster) -> Self {
        Self {
            lanes: vec![Counts::default(); 1 + 2 * roster.size()],
            pairs: Counts::default(),
            streams: Default::default(),
            collectives_run_alone: roster.family() == Family::Firmware,
        }
    }

    #[inline]
    pub fn issue(&mut self, call: &Call, channel: Channel, streams: [bool; 2]) -> Ticket {
        let (pair, matched) = (call.op.is_point_to_point(), channel == Channel::Matched);
        let lane = match call.op {
            Op::Recv if matched => None,
            Op::Recv => Some(2 + 2 * call.peer),
            _ => Some(if pair { 1 + 2 * call.peer } else { 0 }),
        };
        let others = if pair { self.lanes[0].issued } else { self.pairs.issued };
        self.pairs.issued += u64::from(pair && !matched);
        Ticket {
            lane,
            paired: pair && !matched,
            number: lane.map_or(0, |lane| self.lanes[lane].issue()),
            others: if self.collectives_run_alone && !matched { others } else { 0 },
            streams: [0, 1].map(|way| streams[way].then(|| self.streams[way].issue())),
        }
    }

    #[inline]
    pub fn may_run(&self, ticket: &Ticket) -> bool {
        let others = if ticket.paired { self.lanes[0] } else { self.pairs };
        ticket.lane.is_none_or(|lane| self.lanes[lane].finished == ticket.number)
            && others.finished >= ticket.others
            && (0..2).all(|way| ticket.streams[way].is_none_or(|number| self.streams[way].finished == number))
    }

    /// Whether calls in other lanes may have to wait for this one.
    pub fn crosses_lanes(&self, ticket: &Ticket) -> bool {
        (self.collectives_run_alone && (ticket.paired || ticket.lane == Some(0)))
            || ticket.streams != [None; 2]
    }

    /// Whether a receive that will take the next message from `rank`, whatever it is, is not over.
    #[inline]
    pub fn receives_from(&self, rank: usize) -> bool {
        let lane = self.lanes[2 + 2 * rank];
        lane.finished < lane.issued
    }

    #[inline]
    pub fn finish(&mut self, ticket: &Ticket) {
        ticket.lane.into_iter().for_each(|lane| self.lanes[lane].finished += 1);
        self.pairs.finished += u64::from(ticket.paired);
        (0..2).for_each(|way| self.streams[way].finished += u64::from(ticket.streams[way].is_some()));
    }
}

impl Counts {
    #[inline]
    fn issue(&mut self) -> u64 {
        self.issued += 1;
        self.issued - 1
    }
}
