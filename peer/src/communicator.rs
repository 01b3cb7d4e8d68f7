//! A set of ranks that make calls together.

mod registers;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use accl_protocol::call::Call;
use accl_protocol::element::Element;
use accl_protocol::faults;
use accl_protocol::roster::Roster;
use accl_protocol::schedule::{Algorithm, Plan};
use accl_protocol::settings::{Family, RankKind};
use accl_protocol::{Node, Rank};

use crate::cluster::Cluster;
use crate::engine::{Constructor, Core, Shared, Task};
use crate::{Error, ErrorKind, Input, Operation, Output, Request, Result, SharedBuffer, Stream};

/// A set of ranks that make calls together, as one of them holds it.
///
/// Clones refer to the same communicator, and any thread may use one. Calls take effect in the order
/// issued, and every rank must issue its collectives in the same order. The rank closes when the
/// last of its communicators, requests and streams is dropped.
///
/// ```
/// # use accl_peer::cluster::{Cluster, TransportKind};
/// # let world = accl_peer::join(&Cluster::local(1, TransportKind::Auto)?, 0)?;
/// use accl_peer::Function;
///
/// let mut sums = [0.0f32; 2];
/// world.allreduce([1.0f32, 2.0], &mut sums, Function::Sum)?;
/// assert_eq!(sums[0], world.size() as f32);
///
/// let alone = world.subset(&[world.rank()])?;
/// assert_eq!((alone.rank(), alone.size()), (0, 1));
/// world.close()?;
/// # Ok::<(), accl_peer::Error>(())
/// ```
#[derive(Clone)]
pub struct Communicator(Arc<Handle>);

struct Handle {
    session: Arc<Session>,
    index: usize,
    /// As it was created. The engine has the firmware settings that are in force.
    roster: Arc<Roster>,
    rank: Rank,
}

/// Closes the rank when its last user has gone. The progress thread is not a user.
pub(crate) struct Session(pub Arc<Shared>);

/// How [`Communicator::subset_with`] makes a communicator.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SubsetOptions {
    /// States that on every rank, calls on this communicator never overlap in time with calls on
    /// another that shares an FPGA with it. An FPGA could swap their messages (fault F11).
    pub kept_apart: bool,
    /// The schedules to use if there is no FPGA, in place of the cluster file's.
    pub schedule: Option<Family>,
    /// How many subsets and duplicates of the same parent, with the same members, come before this
    /// one; the world counts as its own first (X1). Ranks that state it may create communicators in
    /// any order. By default it is counted.
    pub generation: Option<u64>,
}

impl SubsetOptions {
    /// Sets [`kept_apart`](Self::kept_apart).
    pub fn kept_apart(self) -> Self {
        Self { kept_apart: true, ..self }
    }

    /// Sets [`schedule`](Self::schedule).
    pub fn schedule(self, family: Family) -> Self {
        Self { schedule: Some(family), ..self }
    }

    /// Sets [`generation`](Self::generation).
    pub fn generation(self, generation: u64) -> Self {
        Self { generation: Some(generation), ..self }
    }
}

impl Communicator {
    /// This rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.0.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.roster.size()
    }

    /// The world rank of each rank, in order, and whether it is an FPGA.
    pub fn members(&self) -> impl ExactSizeIterator<Item = (Node, RankKind)> {
        self.0.roster.seats().iter().map(|seat| (seat.node, seat.kind))
    }

    /// The cluster that this rank joined.
    pub fn cluster(&self) -> &Cluster {
        &self.shared().cluster
    }

    /// The schedules in use.
    pub fn family(&self) -> Family {
        self.0.roster.family()
    }

    /// Sets the deadline of this rank's calls, on every communicator, in place of the cluster's `timeout`.
    pub fn set_timeout(&self, timeout: Duration) {
        if !self.shared().is_inherited() {
            self.shared().engine.lock().core.timeout = timeout;
        }
    }

    /// Starts a call that owns its buffers, and returns at once. Any number may be outstanding.
    ///
    /// Errors, even in the arguments, come from the request, together with the buffers.
    pub fn start<I, O>(&self, mut operation: Operation<I, O>) -> Request<I, O>
    where
        I: Input + Send + 'static,
        O: Output + Send + 'static,
    {
        let task = self.resolve(&mut operation);
        Request::start(self.0.session.clone(), self.0.index, task, operation)
    }

    /// Says whether `call` would be invalid or refused, and otherwise how it would run.
    ///
    /// It has no side effect: a refusal here does not poison the communicator.
    pub fn check(&self, call: &Call) -> Result<Algorithm> {
        check(&*self.current_roster()?, self.rank(), call)
    }

    /// The communicator of `ranks` of this one, numbered in the order given.
    ///
    /// Each of them, and no other rank, must call this. It sends nothing, so only their order tells
    /// apart the subsets and duplicates of one parent that have the same list of members: those must be
    /// created in the same order everywhere. Threads that cannot keep an order each need their own parent.
    ///
    /// # Errors
    ///
    /// It is refused if an FPGA in it could confuse it with another communicator: see
    /// [`SubsetOptions::kept_apart`].
    pub fn subset(&self, ranks: &[Rank]) -> Result<Self> {
        self.subset_with(ranks, SubsetOptions::default())
    }

    /// [`subset`](Self::subset), with options.
    pub fn subset_with(&self, ranks: &[Rank], options: SubsetOptions) -> Result<Self> {
        self.derive(
            ranks,
            options,
            Constructor::Subset { parent: self.index(), generation: options.generation },
        )
    }

    /// The communicator of `ranks`, which `constructor` names.
    pub(crate) fn derive(
        &self,
        ranks: &[Rank],
        options: SubsetOptions,
        constructor: Constructor,
    ) -> Result<Self> {
        let (parent, context) =
            (self.current_roster()?, format!("rank {}: a communicator of ranks {ranks:?}", self.rank()));
        let invalid = |reason: String| Error::new(ErrorKind::Invalid, reason).within(&context);
        let mut seen = vec![false; parent.size()];
        for &rank in ranks {
            let seen = seen
                .get_mut(rank)
                .ok_or_else(|| invalid(format!("there is no rank {rank} among {}", parent.size())))?;
            if std::mem::replace(seen, true) {
                return Err(invalid(format!("rank {rank} is named twice")));
            }
        }
        let rank = ranks.iter().position(|&rank| rank == self.rank());
        let rank = rank.ok_or_else(|| invalid("this rank is not among them".into()))?;
        let seats = ranks.iter().map(|&rank| parent.seats()[rank]).collect();
        let family = options.schedule.unwrap_or(self.cluster().schedule);
        let roster = Roster::new(seats, parent.firmware().clone(), family, parent.medium());
        let core = &mut self.shared().engine.lock().core;
        if roster.has_fpga() && !options.kept_apart {
            let world = self.cluster().roster();
            let exposed = std::iter::once(&world)
                .chain(core.rosters())
                .try_for_each(|other| faults::check_overlap(&roster, other));
            exposed.map_err(|refusal| Error::refused(*refusal).within(&context))?;
        }
        Ok(Self::new(self.0.session.clone(), core, roster, rank, constructor))
    }

    /// A buffer of `len` zeros that the ranks on this host read in place, which saves a copy.
    ///
    /// It needs no other rank, and works with any communicator and transport.
    pub fn shared_buffer<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        self.shared().check_process()?;
        SharedBuffer::new(&self.shared().arena, len)
            .map_err(|error| error.within(format_args!("rank {}", self.rank())))
    }

    /// This rank's stream `id`. Streams belong to the rank, not to one communicator.
    pub fn stream(&self, id: u8) -> Stream {
        Stream::new(self.0.session.clone(), id)
    }

    /// Writes this rank's [record](crate::record) of its latest calls and messages, and returns where.
    pub fn write_record(&self) -> Result<PathBuf> {
        self.shared().check_process()?;
        self.shared().engine.lock().core.write_record()
    }

    /// Closes this rank, with all its communicators, once the requests that send have finished.
    ///
    /// # Errors
    ///
    /// What no call has reported: the first failure of a request that had been dropped, or a
    /// [`Mismatch`](ErrorKind::Mismatch) in a last collective in which this rank only sent. It is
    /// [`PeerLost`](ErrorKind::PeerLost) if something that this rank sent may not have arrived.
    pub fn close(self) -> Result<()> {
        self.shared().close()
    }

    pub(crate) fn new(
        session: Arc<Session>,
        core: &mut Core,
        roster: Roster,
        rank: Rank,
        constructor: Constructor,
    ) -> Self {
        let roster = Arc::new(roster);
        Self(Arc::new(Handle { index: core.add(roster.clone(), rank, constructor), session, roster, rank }))
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.session.0
    }

    #[inline]
    pub(crate) fn index(&self) -> usize {
        self.0.index
    }

    pub(crate) fn roster(&self) -> &Roster {
        &self.0.roster
    }

    #[inline(always)]
    pub(crate) fn resolve<I: Input, O: Output>(&self, operation: &mut Operation<I, O>) -> Result<Task> {
        operation.resolve(self.rank(), self.size()).map_err(|(call, invalid)| {
            Error::new(ErrorKind::Invalid, invalid).within(format_args!("rank {}: {}", self.rank(), call.op))
        })
    }
}

/// See [`Communicator::check`].
pub(crate) fn check(roster: &Roster, rank: Rank, call: &Call) -> Result<Algorithm> {
    let context = |error: Error| error.within(format_args!("rank {rank}: {call}"));
    roster.validate(call).map_err(|invalid| context(Error::new(ErrorKind::Invalid, invalid)))?;
    faults::check(roster, rank, call).map_err(|refusal| context(Error::refused(*refusal)))?;
    Ok(Plan::new(roster, rank, *call).algorithm)
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.session.0.is_inherited() {
            self.session.0.engine.lock().core.release(self.index);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // In a forked child this does nothing. The interrupt hook may also fork during it.
        let closed = self.0.close();
        if self.0.is_inherited() {
            std::mem::forget(self.0.clone());
        } else if let Err(error) = closed {
            tracing::warn!("rank {} was dropped, and nobody has seen this: {error}", self.0.local);
        }
    }
}
