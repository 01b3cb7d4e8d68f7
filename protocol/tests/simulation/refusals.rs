//! Each fault of `spec/faults.md`: who is refused, what they are told, and that the advice works.

use accl_protocol::Rank;
use accl_protocol::call::{Call, Op, Types};
use accl_protocol::element::DType::{F16, F32};
use accl_protocol::faults::{self, Refusal};
use accl_protocol::roster::Roster;
use accl_protocol::settings::Fault::{self, *};
use accl_protocol::settings::RankKind;
use accl_protocol::simulator::Simulation;

use crate::rosters::{Setup, call};

/// A call by rank 0, on a communicator in which the test places the FPGAs.
#[derive(Clone)]
struct Scene {
    setup: Setup,
    call: Call,
}

impl Scene {
    fn new(size: usize, op: Op, count: usize, root: Rank) -> Self {
        Self { setup: Setup::with_fpgas(size, 0..size), call: call(op, count, root) }
    }

    fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut scene = self.clone();
        change(&mut scene);
        scene
    }

    fn eager(&self) -> Self {
        self.with(|scene| scene.setup.firmware.max_eager_bytes = 1 << 20)
    }

    fn segments(&self, bytes: usize) -> Self {
        self.with(|scene| scene.setup.seats.iter_mut().for_each(|seat| seat.max_segment_size = bytes))
    }

    fn buffers(&self, bytes: usize) -> Self {
        self.with(|scene| scene.setup.firmware.rx_buffer_size = bytes).segments(bytes)
    }

    fn types(&self, types: Types) -> Self {
        self.with(|scene| scene.call.types = types)
    }

    fn count(&self, count: usize) -> Self {
        self.with(|scene| scene.call.count = count)
    }

    fn fpgas(&self, is_fpga: impl Fn(Rank) -> bool) -> Self {
        let kind = |rank| if is_fpga(rank) { RankKind::Fpga } else { RankKind::Cpu };
        self.with(|scene| scene.setup.seats.iter_mut().for_each(|seat| seat.kind = kind(seat.node)))
    }

    fn refusal(&self) -> Option<Box<Refusal>> {
        faults::check(&self.setup.roster(), 0, &self.call).err()
    }

    fn fault(&self) -> Option<Fault> {
        self.refusal().map(|refusal| refusal.fault)
    }

    #[track_caller]
    fn assert_succeeds(&self) {
        assert_eq!(self.refusal(), None);
        Simulation::new(&self.setup.roster(), 0, self.call).unwrap().prove(1, [2]).unwrap();
    }

    /// Asserts that exactly the FPGAs in `roles` have `fault`, and that `remedy`, which follows the
    /// `advice`, is safe. Returns the safe count.
    #[track_caller]
    fn assert_refused(&self, fault: Fault, roles: &[Rank], advice: &str, remedy: Self) -> Option<usize> {
        self.fpgas(|rank| !roles.contains(&rank) && self.setup.roster().is_fpga(rank)).assert_succeeds();
        remedy.assert_succeeds();
        for &role in roles {
            let scene = self.fpgas(|rank| rank == role);
            let refusal = scene.refusal().expect("it is refused");
            let text = refusal.to_string();
            assert!(text.starts_with(&format!("firmware fault {fault}: FPGA rank {role} ")), "{text}");
            assert!(text.contains(advice), "{text}");
            refusal.safe_count.inspect(|&count| scene.count(count).assert_succeeds());
            assert_ne!(
                scene.with(|scene| scene.setup.firmware.fixed_faults = vec![fault]).fault(),
                Some(fault)
            );
        }
        self.refusal().unwrap().safe_count
    }

    fn risks(&self, emulated: bool) -> Vec<(Fault, Rank)> {
        assert_eq!(self.refusal(), None);
        faults::risks(&self.setup.roster(), 0, &self.call, emulated)
            .iter()
            .map(|risk| (risk.fault, risk.rank))
            .collect()
    }
}

#[test]
fn f1_an_empty_share() {
    let scene = Scene::new(3, Op::Allreduce, 256, 0);
    assert_eq!(scene.assert_refused(F1, &[0, 1, 2], "pad the buffer", scene.count(258).eager()), Some(255));
    let tiny = Scene::new(17, Op::Allreduce, 17, 0).buffers(64).fpgas(|rank| rank == 3);
    tiny.assert_refused(F1, &[3], "raise rx_buffer_size", tiny.buffers(128));
    scene.with(|scene| scene.setup.firmware.fixed_faults = vec![F1]).assert_succeeds();
    assert_eq!(scene.with(|scene| scene.setup.firmware.fixed_faults = vec![F2]).fault(), Some(F1));
}

#[test]
fn f2_a_long_bcast_from_the_last_rank() {
    let scene = Scene::new(3, Op::Bcast, 600, 2).eager();
    assert_eq!(
        scene.assert_refused(F2, &[2], "another root", scene.with(|scene| scene.call.root = 1)),
        Some(256)
    );
    let near_rendezvous = scene.with(|scene| scene.setup.firmware.max_eager_bytes = 3072);
    assert_eq!(near_rendezvous.refusal().unwrap().safe_count, Some(769));
}

#[test]
fn f23_an_odd_count_of_f16_over_coyote() {
    let coyote = |scene: Scene| scene.types(Types::all(F16)).with(|scene| scene.setup.medium.coyote = true);
    let eager = coyote(Scene::new(3, Op::Bcast, 7, 1)).fpgas(|rank| rank != 0);
    assert_eq!(eager.assert_refused(F23, &[1], "an even count", eager.count(8)), Some(6));
    let rendezvous = coyote(Scene::new(3, Op::Bcast, 1001, 1));
    rendezvous.assert_refused(F23, &[0, 1, 2], "an even count", rendezvous.count(1000));
    // An even count may leave each rank an odd share.
    let shares = coyote(Scene::new(3, Op::Allreduce, 42, 0)).fpgas(|rank| rank == 2);
    assert_eq!(shares.fault(), None);
    assert_eq!(shares.count(44).fault(), Some(F23));
    eager.with(|scene| scene.setup.medium.coyote = false).assert_succeeds();
}

#[test]
fn f3_gather_offers() {
    let scene = Scene::new(4, Op::Gather, 300, 1);
    scene.assert_refused(F3, &[1], "first or last rank", scene.with(|scene| scene.call.root = 3));
    let stray = Scene::new(5, Op::Gather, 9000, 3);
    stray.assert_refused(F3, &[3], "an offer too many", stray.with(|scene| scene.call.root = 0));
    let pair = Scene::new(2, Op::Gather, 9000, 0);
    assert_eq!(
        pair.assert_refused(F3, &[0], "make the root a CPU", pair.fpgas(|rank| rank == 1)),
        Some(8192)
    );
}

/// Against a model of the root's loop of offers, which skips the root only between bursts.
#[test]
fn f3_is_exact() {
    for (size, root) in (2..12).flat_map(|size| (0..size).map(move |root| (size, root))) {
        for fan_in in 1..14 {
            let (mut offers, mut next, mut done) = (Vec::new(), 0, 0);
            while done < size - 1 {
                if offers.len() < size - 1 {
                    let burst = if next == root { 0 } else { fan_in - (offers.len() - done) };
                    offers.extend(next..next + burst);
                    next += burst.max(1);
                }
                done += usize::from(offers.len() > done);
            }
            let right = offers.iter().copied().eq((0..size).filter(|&rank| rank != root));
            let scene = Scene::new(size, Op::Gather, 9000, root)
                .with(|scene| scene.setup.firmware.tuning.gather_flat_tree_max_fanin = fan_in);
            assert_eq!(scene.fault(), (!right).then_some(F3), "{size} ranks, root {root}, fan-in {fan_in}");
        }
    }
}

#[test]
fn f4_f5_f21_tree_reduce() {
    for (fault, size, roles) in [(F4, 8, &[1][..]), (F5, 10, &[5, 9]), (F21, 10, &[1])] {
        let scene = Scene::new(size, Op::Reduce, 3000, 1);
        let remedy = scene.fpgas(|rank| rank % 4 != 1);
        let scene = scene.fpgas(|rank| rank % 4 != 1 || roles.contains(&rank));
        scene.assert_refused(fault, roles, "every fourth place", remedy);
    }
    let patched =
        Scene::new(13, Op::Allreduce, 3000, 0).with(|scene| scene.setup.firmware.fixed_faults = vec![F5]);
    patched.assert_refused(F21, &[0, 8], "every fourth place", patched.fpgas(|rank| rank % 4 != 0));
}

#[test]
fn f6_a_spare_buffer() {
    let larger = |scene: &Scene| scene.with(|scene| scene.setup.firmware.max_rendezvous_bytes *= 2);
    let flat = Scene::new(4, Op::Reduce, 2049, 0);
    assert_eq!(flat.assert_refused(F6, &[0], "raise max_rendezvous_bytes", larger(&flat)), Some(2048));
    flat.with(|scene| scene.call.root = 3).assert_succeeds();
    let tree = Scene::new(7, Op::ReduceScatter, 1171, 0).fpgas(|rank| rank % 4 != 0);
    assert_eq!(tree.assert_refused(F6, &[2], "raise max_rendezvous_bytes", larger(&tree)), Some(1170));
}

#[test]
fn f7_f12_receives_that_span_messages() {
    let scene = Scene::new(2, Op::Scatter, 16 * 256 + 1, 0).eager();
    assert_eq!(scene.assert_refused(F12, &[1], "raise rx_buffer_size", scene.buffers(2048)), Some(16 * 256));
    let scene = scene.with(|scene| scene.setup.firmware.rx_buffer_count = 64);
    assert_eq!(scene.assert_refused(F7, &[1], "raise rx_buffer_size", scene.buffers(2048)), Some(16 * 256));
    // Each piece is two messages, and so leaves one entry.
    let pieces = Scene::new(2, Op::Send, 16 * 256, 1).eager().segments(512);
    assert_eq!(
        pieces.assert_refused(F7, &[1], "max_segment_size", pieces.buffers(2048)),
        Some(15 * 256 + 128)
    );
}

#[test]
fn f8_f17_ragged_cuts() {
    let scene = Scene::new(2, Op::Bcast, 60, 0).segments(100);
    assert_eq!(scene.assert_refused(F8, &[0], "multiple of 64", scene.segments(128)), Some(25));
    let patched = scene.with(|scene| scene.setup.firmware.fixed_faults = vec![F8]);
    assert_eq!(patched.refusal().map(|refusal| (refusal.fault, refusal.rank)), Some((F17, 1)));
    // Below one word a CPU sender has no safe cut.
    let narrow = scene.segments(36).fpgas(|rank| rank == 1);
    assert_eq!(narrow.assert_refused(F17, &[1], "multiple of 64", narrow.segments(64)), Some(9));
    let reduce = Scene::new(4, Op::Reduce, 251, 0).eager().buffers(1000).segments(1024);
    let reduce = reduce.with(|scene| scene.setup.seats[2].max_segment_size = 1000).fpgas(|rank| rank == 2);
    assert_eq!(reduce.assert_refused(F17, &[2], "multiple of 128", reduce.buffers(896)), Some(250));
}

#[test]
fn f13_a_message_longer_than_a_buffer() {
    let scene = Scene::new(3, Op::Scatter, 400, 0).eager().segments(2048);
    assert_eq!(
        scene.assert_refused(F13, &[1, 2], "lower its max_segment_size", scene.segments(1024)),
        Some(256)
    );
}

#[test]
fn f15_operand_types() {
    let (narrows, widens) = (Types::between(F32, F16), Types::between(F16, F32));
    let wire_f16 = Types { wire: F16, ..narrows };
    let scene = |size, op| Scene::new(size, op, 30, 1);
    for types in [narrows, widens, wire_f16] {
        scene(2, Op::Allreduce).types(types).assert_refused(
            F15,
            &[0, 1],
            "one type",
            scene(2, Op::Allreduce),
        );
        for op in [Op::Scatter, Op::Gather, Op::ReduceScatter] {
            scene(3, op).types(types).assert_succeeds();
        }
    }
    let (pair, ring, chain) = (scene(2, Op::Allgather), scene(3, Op::Allgather), scene(3, Op::Reduce));
    ring.types(wire_f16).assert_refused(F15, &[0, 1, 2], "one type", ring.clone());
    pair.types(narrows).assert_refused(F15, &[0, 1], "f16 as the wire type", pair.types(wire_f16));
    chain.types(narrows).assert_refused(F15, &[2], "f16 as the wire type", chain.types(wire_f16));
    [ring, chain].iter().for_each(|scene| scene.types(widens).assert_succeeds());
}

#[test]
fn f18_tree_reduce_in_host_memory() {
    let device = Scene::new(6, Op::Reduce, 3000, 0).fpgas(|rank| rank % 4 != 0);
    let host = device.with(|scene| scene.setup.firmware.host_buffers = true);
    assert_eq!(host.refusal().map(|refusal| (refusal.fault, refusal.rank)), Some((F18, 3)));
    host.fpgas(|rank| rank != 3).assert_refused(F18, &[0, 4], "device memory", device);
    host.count(1300).assert_succeeds();
}

#[test]
fn u1_rendezvous_without_rdma() {
    let tcp = |op, count, root| Scene::new(3, op, count, root).with(|scene| scene.setup.medium.rdma = false);
    let (all, bcast, send) = ([0, 1, 2], tcp(Op::Bcast, 300, 0), tcp(Op::Send, 300, 2));
    assert_eq!(bcast.assert_refused(U1, &all, "raise max_eager_bytes", bcast.eager()), Some(256));
    assert_eq!(send.assert_refused(U1, &[0, 2], "raise max_eager_bytes", send.eager()), Some(256));
    assert_eq!(
        tcp(Op::Barrier, 0, 0).assert_refused(U1, &all, "allgather of one", tcp(Op::Allgather, 1, 0)),
        None
    );
    assert_eq!(tcp(Op::Alltoall, 4, 0).assert_refused(U1, &all, "a scatter", tcp(Op::Scatter, 4, 2)), None);
}

#[test]
fn u2_alltoall_with_compression_or_streams() {
    let plain = Scene::new(2, Op::Alltoall, 4, 0);
    let wire = plain.with(|scene| scene.call.types.wire = F16);
    for scene in [wire, plain.types(Types::between(F16, F32)), plain.with(|scene| scene.call.streamed = true)]
    {
        assert_eq!(scene.assert_refused(U2, &[0, 1], "plain buffers", plain.clone()), None);
    }
}

#[test]
fn f11_a_shared_rank_number() {
    let mut setup = Setup::with_fpgas(4, [1]);
    let subset = |setup: &Setup, nodes: &[usize]| -> Roster {
        Setup { seats: nodes.iter().map(|&node| setup.seats[node]).collect(), ..setup.clone() }.roster()
    };
    let refusal = faults::check_overlap(&subset(&setup, &[1, 2]), &setup.roster()).err();
    assert_eq!(refusal, None, "rank 1 of the world is the FPGA itself");
    assert_eq!(faults::check_overlap(&subset(&setup, &[2, 3]), &setup.roster()), Ok(()));
    let refusal = faults::check_overlap(&subset(&setup, &[2, 1]), &setup.roster()).unwrap_err();
    assert_eq!((refusal.fault, refusal.rank), (F11, 1));
    setup.firmware.fixed_faults = vec![F11];
    assert_eq!(faults::check_overlap(&subset(&setup, &[2, 1]), &setup.roster()), Ok(()));
}

#[test]
fn f9_f10_f19_f20_f22_are_risks() {
    let scatter = Scene::new(3, Op::Scatter, 7 * 256, 1);
    assert_eq!(scatter.eager().risks(true), [(F9, 1)]);
    assert_eq!([scatter.eager().risks(false), scatter.eager().count(6 * 256).risks(true)], [[], []]);
    assert_eq!(scatter.risks(false), [(F10, 1)]);
    assert_eq!(scatter.risks(true), [(F10, 1), (F22, 0)]);
    assert_eq!(scatter.fpgas(|rank| rank != 1).risks(false), []);
    let long = scatter.eager().buffers(8192).count(1200);
    assert_eq!(long.risks(false), [(F19, 0)]);
    assert_eq!(long.segments(4032).risks(false), []);
    let barrier = |size| Scene::new(size, Op::Barrier, 0, 0);
    assert_eq!(barrier(12).risks(false), [(F20, 0)]);
    assert_eq!([barrier(11).risks(false), barrier(12).risks(true)], [[], []]);
    assert_eq!(barrier(12).with(|scene| scene.setup.firmware.fixed_faults = vec![F20]).risks(false), []);
}
