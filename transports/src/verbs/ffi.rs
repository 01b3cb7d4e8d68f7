//! The calls into libibverbs. Each object lives as long as whatever was made from it.
#![allow(unsafe_code)]

mod memory;

use std::ffi::CStr;
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::net::Ipv6Addr;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rdma_mummy_sys::*;

pub(super) use self::memory::{Piece, ReceiveBuffers, Region, RemoteMemory, SendBuffers};
use super::choice::{Gid, Network, Partition};
use crate::process::Descriptor;
use crate::rdma::{QueuePair, Settings};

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
    /// # Safety
    ///
    /// Unless null, `object` is live and nobody else's, and `destroy` is the function for it.
    unsafe fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T) -> i32) -> io::Result<Self> {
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
    transport: ibv_transport_type::Type,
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
                let transport = (*device).transport_type;
                Ok(Self { name, transport, context: Owned::new(ibv_open_device(device), ibv_close_device)? })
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
                    // A GID's type has no value for these, and is given as InfiniBand's or RoCE v1's.
                    _ if self.transport == ibv_transport_type::IBV_TRANSPORT_IWARP => Network::Iwarp,
                    _ if self.transport != ibv_transport_type::IBV_TRANSPORT_IB => Network::Other,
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

    /// A port's table of partition keys.
    pub fn partition_keys(&self, port: u8) -> Vec<u16> {
        let query = |index: u16| {
            let mut key = 0;
            // SAFETY: the context is open, and the call writes one key. It fails past the table's end.
            let result = unsafe { ibv_query_pkey(self.context.get(), port, index.into(), &mut key) };
            (result == 0).then(|| u16::from_be(key))
        };
        (0..=u16::MAX).map_while(query).collect()
    }
}

/// A device with one protection domain, and one completion queue for all its queue pairs.
pub(super) struct Device {
    pub gid: Gid,
    pub partition: Partition,
    service_level: u8,
    traffic_class: u8,
    /// Readable once a completion has followed [`arm`](Self::arm).
    pub events: Arc<Descriptor>,
    completions: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    domain: Owned<ibv_pd>,
    _context: Context,
}

/// A request that is over: what it received if it is a receive, or why it failed.
pub(super) struct Completion {
    pub id: u64,
    pub outcome: Result<Option<Received>, String>,
}

/// Proof that the device is done with one more receive buffer of a queue pair.
pub(super) struct Received {
    queue_pair: u32,
    len: usize,
}

impl Device {
    /// Prepares for at most `depth` requests at once.
    pub fn new(
        context: Context,
        gid: Gid,
        partition: Partition,
        settings: &Settings,
        depth: usize,
    ) -> io::Result<Arc<Self>> {
        let (raw, depth) = (context.context.get(), depth.clamp(1, i32::MAX as usize) as i32);
        // SAFETY: each object is made from live ones, and the channel's descriptor is open.
        unsafe {
            let domain = Owned::new(ibv_alloc_pd(raw), ibv_dealloc_pd)?;
            let channel = Owned::new(ibv_create_comp_channel(raw), ibv_destroy_comp_channel)?;
            let completions =
                Owned::new(ibv_create_cq(raw, depth, null_mut(), channel.get(), 0), ibv_destroy_cq)?;
            let events = BorrowedFd::borrow_raw((*channel.get()).fd);
            let events = Arc::new(Descriptor::open(|| events.try_clone_to_owned())?);
            rustix::io::ioctl_fionbio(&events, true)?;
            let Settings { service_level, traffic_class, .. } = *settings;
            Ok(Arc::new(Self {
                gid,
                partition,
                service_level,
                traffic_class,
                events,
                completions,
                channel,
                domain,
                _context: context,
            }))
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
                    ibv_wc_status::IBV_WC_SUCCESS if (*entry).opcode != ibv_wc_opcode::IBV_WC_RECV => {
                        Ok(None)
                    }
                    ibv_wc_status::IBV_WC_SUCCESS => {
                        Ok(Some(Received { queue_pair: (*entry).qp_num, len: (*entry).byte_len as usize }))
                    }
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

/// A queue pair of a reliable connection.
pub(super) struct Queues {
    pair: Owned<ibv_qp>,
    device: Arc<Device>,
    has_buffers: bool,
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
        let queues = Self { pair, device: device.clone(), has_buffers: false };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        queues.enter(ibv_qp_state::IBV_QPS_INIT, mask, |attributes| {
            attributes.port_num = device.gid.port;
            attributes.pkey_index = device.partition.index;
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
            route.sl = self.device.service_level;
            route.grh.traffic_class = self.device.traffic_class;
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
