//! Letting a wait hold more than the usual limit, as far as memory allows (X5).

use std::fs;
use std::path::Path;

use super::Core;

/// For each version of control groups: the controller's name, its mount, and the files of a group's limit and use.
const CONTROL_GROUPS: [[&str; 4]; 2] = [
    ["", "sys/fs/cgroup", "memory.max", "memory.current"],
    ["memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"],
];

impl Core {
    /// Raises the limit on held messages if it has been reached and there is memory, and says whether it did.
    pub fn make_room(&mut self) -> bool {
        self.endpoint.is_full()
            && free_memory(Path::new("/")).is_some_and(|free| self.endpoint.raise_held_limit(free))
    }
}

/// The bytes that both the host and this process's control groups have left, by the files under `root`.
///
/// An allocation does not tell: it succeeds, and the kernel ends the process once the pages are written.
#[cold]
fn free_memory(root: &Path) -> Option<usize> {
    let host = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let available = host.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let mut free = available.trim_end_matches("kB").trim().parse::<usize>().ok()?.saturating_mul(1024);
    for line in fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        for [controller, mount, limit, used] in CONTROL_GROUPS {
            if !controllers.split(',').any(|name| name == controller) {
                continue;
            }
            for group in Path::new(group).ancestors() {
                let folder = root.join(mount).join(group);
                if let (Some(limit), Some(used)) = (number(&folder.join(limit)), number(&folder.join(used))) {
                    free = free.min(limit.saturating_sub(used));
                }
            }
        }
    }
    Some(free)
}

fn number(file: &Path) -> Option<usize> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use std::thread::scope;
    use std::time::Duration;

    use accl_protocol::endpoint::Endpoint;
    use accl_protocol::settings::RankKind;

    use super::*;
    use crate::cluster::{ClusterBuilder, TransportKind};
    use crate::{Communicator, Family, join, op};

    const MIB: usize = 1 << 20;

    #[test]
    fn a_wait_reads_past_more_than_the_usual_limit() {
        let waits: [fn(&Communicator); 4] = [
            |world| _ = world.recv(&mut [0], 0, 2).unwrap(),
            |world| _ = world.start(op::recv([0], 0, 2)).wait().unwrap(),
            |world| _ = world.probe(0, 2).unwrap(),
            |world| world.bcast(&mut [0], 0).unwrap(),
        ];
        for wait in waits {
            let builder = ClusterBuilder::new().transport(TransportKind::Shm).schedule(Family::Tuned);
            let cluster = builder.timeout(Duration::from_secs(20)).local(2).unwrap();
            scope(|scope| {
                scope.spawn(|| {
                    let world = join(&cluster, 0).unwrap();
                    let large = world.start(op::send(vec![7u8; 64 * MIB], 1, 1));
                    world.send([1], 1, 2).unwrap();
                    world.bcast(&mut [1], 0).unwrap();
                    large.wait().unwrap();
                    world.recv(&mut [0], 1, 3).unwrap();
                });
                let world = join(&cluster, 1).unwrap();
                world.shared().engine.lock().core.endpoint.set_usual_limit(32 * MIB);
                wait(&world);
                assert!(world.shared().engine.lock().core.endpoint.held_limit() > 64 * MIB);
                let mut large = vec![0u8; 64 * MIB];
                world.recv(&mut large, 0, 1).unwrap();
                assert!(large.iter().all(|&byte| byte == 7));
                world.send([1], 0, 3).unwrap();
            });
        }
    }

    #[test]
    fn the_limit_rises_to_half_of_the_memory() {
        let (mut endpoint, memory) = (Endpoint::new(0, [RankKind::Cpu; 2]), 3072 * MIB);
        while endpoint.raise_held_limit(memory - endpoint.held_limit()) {}
        assert_eq!(endpoint.held_limit(), memory / 2);
    }

    #[test]
    fn free_memory_is_the_least_that_the_host_or_a_control_group_has_left() {
        let root = std::env::temp_dir().join(format!("accl-memory-{}", std::process::id()));
        let write = |file: &str, text: &str| {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), text).unwrap();
        };
        assert_eq!(free_memory(&root), None);
        write("proc/meminfo", "MemFree:  1 kB\nMemAvailable:   8 kB\n");
        write("proc/self/cgroup", "4:memory:/job\n0::/job/step\n");
        write("sys/fs/cgroup/job/step/memory.max", "max\n");
        write("sys/fs/cgroup/job/step/memory.current", "10\n");
        assert_eq!(free_memory(&root), Some(8192));
        write("sys/fs/cgroup/job/memory.max", "5000\n");
        write("sys/fs/cgroup/job/memory.current", "1000\n");
        assert_eq!(free_memory(&root), Some(4000));
        write("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n");
        write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
        assert_eq!(free_memory(&root), Some(2000));
        fs::remove_dir_all(root).unwrap();
    }
}
