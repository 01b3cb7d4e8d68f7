//! The calls into libibverbs. Each object lives as long as whatever was made from it.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::net::Ipv6Addr;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rdma_mummy_sys::*;

use super::choice::{Gid, Network};
use crate::rdma::QueuePair;
use crate::shm::{Arena, ArenaBytes};

/// The most entries that are read from a device's GID tables. The kernel counts their bytes in 16 bits.
const MAX_GIDS: usize = 2000;

/// The completions that one poll takes.
const BATCH: usize = 16;

/// A packet is repeated after 4.096 µs × 2^17, about half a second, and seven times at most.
const TIMEOUT: u8 = 17;
const RETRIES: u8 = 7;

/// A sender that finds no receive buffer tries again after 0.16 ms, which seven means for ever.
const NOT_READY_PAUSE: u8 = 8;
const NOT_READY_RETRIES: u8 = 7;

/// An object of the library, and the function that destroys it.
#[derive(Debug)]
struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> i32);

// SAFETY: libibverbs is thread-safe, and its objects belong to no thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T) -> i32) -> io::Result<Self> {
        NonNull::new(object).map(|object| Self(object, destroy)).ok_or_else(io::Error::last_os_error)
    }

    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is this value's alone, and fields are ordered so that its users went first.
        unsafe { self.1(self.get()) };
    }
}

/// An open device.
pub(super) struct Context {
    pub name: String,
    context: Owned<ibv_context>,
}

impl Context {
    /// Opens every device. Without the library it fails as `Unsupported`.
    pub fn all() -> io::Result<Vec<io::Result<Self>>> {
        let mut count = 0;
        // SAFETY: the list holds `count` devices, each with a name, and is freed after its last use.
        unsafe {
            let list = NonNull::new(ibv_get_device_list(&mut count)).ok_or_else(io::Error::last_os_error)?;
            let open = |&device: &*mut ibv_device| {
                let name = CStr::from_ptr(ibv_get_device_name(device)).to_string_lossy().into_owned();
                Ok(Self { name, context: Owned::new(ibv_open_device(device), ibv_close_device)? })
            };
            let all = std::slice::from_raw_parts(list.as_ptr(), count as usize).iter().map(open).collect();
            ibv_free_device_list(list.as_ptr());
            Ok(all)
        }
    }

    /// The entries of its ports' GID tables.
    pub fn gids(&self) -> io::Result<Vec<Gid>> {
        let mut entries = Vec::<ibv_gid_entry>::with_capacity(MAX_GIDS);
        // SAFETY: the call writes at most `MAX_GIDS` entries, and returns how many, or an error negated.
        unsafe {
            let count = ibv_query_gid_table(self.context.get(), entries.as_mut_ptr(), MAX_GIDS, 0);
            entries.set_len(usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(-count as i32))?);
        }
        let usable = entries.iter().filter(|entry| entry.gid_index <= u8::MAX.into());
        let gid = |entry: &ibv_gid_entry| {
            // SAFETY: zeros are valid attributes, and the call fills them in.
            let mut port: ibv_port_attr = unsafe { zeroed() };
            // SAFETY: the context is open.
            check(unsafe { ibv_query_port(self.context.get(), entry.port_num as u8, &mut port) })?;
            Ok(Gid {
                device: self.name.clone(),
                port: entry.port_num as u8,
                index: entry.gid_index as u8,
                // SAFETY: both forms of a GID are sixteen plain bytes.
                address: Ipv6Addr::from(unsafe { entry.gid.raw }),
                network: match entry.gid_type {
                    IBV_GID_TYPE_IB => Network::InfiniBand,
                    IBV_GID_TYPE_ROCE_V1 => Network::RoceV1,
                    _ => Network::RoceV2,
                },
                active: port.state == ibv_port_state::IBV_PORT_ACTIVE,
                mtu: 128 << port.active_mtu,
                lid: port.lid,
            })
        };
        usable.map(gid).collect()
    }
}

/// A device with one protection domain, and one completion queue for all its queue pairs.
pub(super) struct Device {
    pub gid: Gid,
    /// Readable once a completion has followed [`arm`](Self::arm).
    pub events: Arc<OwnedFd>,
    completions: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    domain: Owned<ibv_pd>,
    _context: Context,
}

/// A request that is over: the bytes that it received, or why it failed.
pub(super) struct Completion {
    pub id: u64,
    pub outcome: Result<usize, String>,
}

impl Device {
    /// Prepares for at most `depth` requests at once.
    pub fn new(context: Context, gid: Gid, depth: usize) -> io::Result<Arc<Self>> {
        let (raw, depth) = (context.context.get(), depth.clamp(1, i32::MAX as usize) as i32);
        // SAFETY: each object is made from live ones, and the channel's descriptor is open.
        unsafe {
            let domain = Owned::new(ibv_alloc_pd(raw), ibv_dealloc_pd)?;
            let channel = Owned::new(ibv_create_comp_channel(raw), ibv_destroy_comp_channel)?;
            let completions =
                Owned::new(ibv_create_cq(raw, depth, null_mut(), channel.get(), 0), ibv_destroy_cq)?;
            let events = Arc::new(BorrowedFd::borrow_raw((*channel.get()).fd).try_clone_to_owned()?);
            rustix::io::ioctl_fionbio(&events, true)?;
            Ok(Arc::new(Self { gid, events, completions, channel, domain, _context: context }))
        }
    }

    /// Shows `visit` the next few completions. False if there were none.
    #[inline]
    pub fn poll(&self, mut visit: impl FnMut(Completion)) -> io::Result<bool> {
        let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        // SAFETY: the call writes at most `BATCH` completions.
        let count = unsafe { ibv_poll_cq(self.completions.get(), BATCH as i32, batch.as_mut_ptr().cast()) };
        let count =
            usize::try_from(count).map_err(|_| io::Error::other("the completion queue has failed"))?;
        for entry in batch[..count].iter().map(MaybeUninit::as_ptr) {
            // SAFETY: every completion has an id and a status, whose name is static. A receive that
            // succeeded has a length.
            visit(unsafe {
                let outcome = match (*entry).status {
                    ibv_wc_status::IBV_WC_SUCCESS if (*entry).opcode != ibv_wc_opcode::IBV_WC_RECV => Ok(0),
                    ibv_wc_status::IBV_WC_SUCCESS => Ok((*entry).byte_len as usize),
                    status => Err(CStr::from_ptr(ibv_wc_status_str(status)).to_string_lossy().into_owned()),
                };
                Completion { id: (*entry).wr_id, outcome }
            });
        }
        Ok(count > 0)
    }

    /// Clears the events so far, and asks for one at the next completion.
    pub fn arm(&self) -> io::Result<()> {
        let (mut queue, mut user) = (null_mut(), null_mut());
        // SAFETY: the channel does not block, and each event that it gives is acknowledged.
        unsafe {
            while ibv_get_cq_event(self.channel.get(), &mut queue, &mut user) == 0 {
                ibv_ack_cq_events(queue, 1);
            }
            check(ibv_req_notify_cq(self.completions.get(), 0))
        }
    }
}

/// What the device may do with memory, besides read it.
#[derive(Clone, Copy)]
pub(super) enum Access {
    Send,
    Receive,
    /// Let peers write to it, under this made-up address.
    Remote(u64),
}

/// Memory that the device knows.
pub(super) struct Region {
    region: Owned<ibv_mr>,
    _device: Arc<Device>,
}

/// Bytes of a [`Region`], as a request names them.
pub(super) struct Piece(ibv_sge);

impl Region {
    /// Lets the device read `bytes`. It holds on to their pages, so it can do no harm if they are freed.
    pub fn readable(device: &Arc<Device>, bytes: &[u8]) -> io::Result<Self> {
        Self::new(device, bytes.as_ptr().cast_mut(), bytes.len(), Access::Send)
    }

    /// The key under which peers write to it.
    pub fn rkey(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.region.get()).rkey }
    }

    /// The key under which requests name it.
    pub fn lkey(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.region.get()).lkey }
    }

    fn new(device: &Arc<Device>, start: *mut u8, len: usize, access: Access) -> io::Result<Self> {
        let (local, remote) =
            (ibv_access_flags::IBV_ACCESS_LOCAL_WRITE, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE);
        let (address, flags) = match access {
            Access::Send => (start.addr() as u64, 0),
            Access::Receive => (start.addr() as u64, local.0),
            Access::Remote(address) => (address, (local | remote).0),
        };
        // SAFETY: the kernel checks the range. Only `Memory`, which owns its bytes, allows writing.
        let region =
            unsafe { ibv_reg_mr_iova(device.domain.get(), start.cast(), len, address, flags as i32) };
        Ok(Self { region: Owned::new(region, ibv_dereg_mr)?, _device: device.clone() })
    }
}

impl Piece {
    /// The device checks that `bytes` are in the region of `lkey`.
    pub fn new(bytes: &[u8], lkey: u32) -> Self {
        Self(ibv_sge { addr: bytes.as_ptr().addr() as u64, length: bytes.len() as u32, lkey })
    }
}

/// A region with bytes of its own.
pub(super) struct Memory {
    pub region: Region,
    start: NonNull<[u8]>,
    _bytes: ArenaBytes,
}

// SAFETY: the pointer is to `_bytes`, which belong to no thread.
unsafe impl Send for Memory {}

impl Memory {
    pub fn new(device: &Arc<Device>, arena: &Arc<Arena>, len: usize, access: Access) -> io::Result<Self> {
        let mut bytes = arena.allocate(len)?;
        let start = NonNull::from(&mut *bytes);
        Ok(Self { region: Region::new(device, start.as_ptr().cast(), len, access)?, start, _bytes: bytes })
    }

    pub fn len(&self) -> usize {
        self.start.len()
    }

    /// Bytes that the device has finished writing, or does not write.
    #[inline]
    pub fn get(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: it is in bounds. A peer that writes to a window after its done garbles only its own data.
        unsafe { self.part(range).as_ref() }
    }

    /// Bytes that no request names.
    #[inline]
    pub fn get_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: it is in bounds, and `&mut self` shows that there is no other slice.
        unsafe { self.part(range).as_mut() }
    }

    /// Bytes for a request, which the device uses until its completion.
    #[inline]
    pub fn piece(&mut self, range: Range<usize>) -> Piece {
        Piece::new(self.get(range), self.region.lkey())
    }

    #[inline]
    fn part(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= range.end && range.end <= self.len());
        // SAFETY: it is in bounds.
        NonNull::slice_from_raw_parts(unsafe { self.start.cast::<u8>().add(range.start) }, range.len())
    }
}

/// A queue pair of a reliable connection.
pub(super) struct Queues {
    pair: Owned<ibv_qp>,
    device: Arc<Device>,
}

impl Queues {
    /// Queues for `depth` requests in each direction, ready to take receive buffers.
    pub fn new(device: &Arc<Device>, depth: usize) -> io::Result<Self> {
        // SAFETY: zeros are valid attributes, and the domain and the completion queue are live.
        let pair = unsafe {
            let mut init: ibv_qp_init_attr = zeroed();
            (init.send_cq, init.recv_cq) = (device.completions.get(), device.completions.get());
            (init.cap.max_send_wr, init.cap.max_recv_wr) = (depth as u32, depth as u32);
            (init.cap.max_send_sge, init.cap.max_recv_sge) = (1, 1);
            (init.qp_type, init.sq_sig_all) = (ibv_qp_type::IBV_QPT_RC, 1);
            Owned::new(ibv_create_qp(device.domain.get(), &mut init), ibv_destroy_qp)?
        };
        let queues = Self { pair, device: device.clone() };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        queues.enter(ibv_qp_state::IBV_QPS_INIT, mask, |attributes| {
            attributes.port_num = device.gid.port;
            attributes.qp_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
        })?;
        Ok(queues)
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.pair.get()).qp_num }
    }

    /// Connects this end, which `own` describes, to `theirs`.
    pub fn connect(&self, own: &QueuePair, theirs: &QueuePair) -> io::Result<()> {
        let path = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        let mask = path | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(ibv_qp_state::IBV_QPS_RTR, mask, |attributes| {
            attributes.path_mtu = (own.mtu.min(theirs.mtu) / 128).ilog2();
            (attributes.dest_qp_num, attributes.rq_psn) = (theirs.number, theirs.psn);
            attributes.min_rnr_timer = NOT_READY_PAUSE;
            let route = &mut attributes.ah_attr;
            (route.port_num, route.dlid, route.is_global) = (self.device.gid.port, theirs.lid, 1);
            route.grh.dgid = ibv_gid { raw: theirs.gid };
            (route.grh.sgid_index, route.grh.hop_limit) = (self.device.gid.index, 64);
        })?;
        let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        let mask = retries | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(ibv_qp_state::IBV_QPS_RTS, mask, |attributes| {
            (attributes.timeout, attributes.retry_cnt) = (TIMEOUT, RETRIES);
            (attributes.rnr_retry, attributes.sq_psn) = (NOT_READY_RETRIES, own.psn);
        })
    }

    /// Makes the device give up every request.
    pub fn halt(&self) -> io::Result<()> {
        self.enter(ibv_qp_state::IBV_QPS_ERR, Mask::IBV_QP_STATE, |_| {})
    }

    /// Posts a SEND, or a WRITE to an address under a key.
    #[inline]
    pub fn send(&self, id: u64, mut piece: Piece, target: Option<(u64, u32)>) -> io::Result<()> {
        // SAFETY: zeros are a valid request, and the call copies it.
        unsafe {
            let mut request: ibv_send_wr = zeroed();
            (request.wr_id, request.sg_list, request.num_sge) = (id, &mut piece.0, 1);
            request.opcode = ibv_wr_opcode::IBV_WR_SEND;
            if let Some((remote_addr, rkey)) = target {
                (request.opcode, request.wr.rdma) =
                    (ibv_wr_opcode::IBV_WR_RDMA_WRITE, rdma_t { remote_addr, rkey });
            }
            check(ibv_post_send(self.pair.get(), &mut request, &mut null_mut()))
        }
    }

    /// Posts a receive buffer.
    #[inline]
    pub fn receive(&self, id: u64, mut piece: Piece) -> io::Result<()> {
        let mut request = ibv_recv_wr { wr_id: id, next: null_mut(), sg_list: &mut piece.0, num_sge: 1 };
        // SAFETY: the call copies the request, and the device writes only to a region that allows it.
        check(unsafe { ibv_post_recv(self.pair.get(), &mut request, &mut null_mut()) })
    }

    fn enter(
        &self,
        state: ibv_qp_state::Type,
        mask: Mask,
        set: impl FnOnce(&mut ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: zeros are valid attributes.
        let mut attributes = ibv_qp_attr { qp_state: state, ..unsafe { zeroed() } };
        set(&mut attributes);
        // SAFETY: the queue pair is live.
        check(unsafe {
            ibv_modify_qp(self.pair.get(), &mut attributes, (mask | Mask::IBV_QP_STATE).0 as i32)
        })
    }
}

type Mask = ibv_qp_attr_mask;

fn check(result: i32) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(result)) }
}
