//! Which rank this process is: from a flag, our own variable or a launcher's.

use std::fmt;

use super::values::quoted;
use super::{Cluster, ClusterError, RANK_OFFSET_VARIABLE, RANK_VARIABLE, RankKind};

/// This process's rank in `cluster`, from the environment. See [`RankClaim`] for the rules.
pub fn rank_from_env(cluster: &Cluster) -> Result<usize, ClusterError> {
    RankClaim::find(None, None)?.rank_in(cluster)
}

/// What a process has been told of its rank, and by whom.
///
/// The first of these counts: a flag, `ACCL_RANK`, torchrun's `RANK`, mpirun's `OMPI_COMM_WORLD_RANK`
/// or `PMI_RANK`, and srun's `SLURM_PROCID`. That is the order in which launchers nest, innermost
/// first. The offset is added to a launcher's rank only. A process that was told nothing is the
/// cluster's CPU rank, if there is just one.
#[derive(Clone, Debug)]
pub struct RankClaim {
    source: Option<Setting>,
    offset: Option<Setting>,
}

impl RankClaim {
    /// Reads the environment. The values of `--rank` and `--rank-offset` outrank it.
    pub fn find(rank: Option<usize>, offset: Option<usize>) -> Result<Self, ClusterError> {
        Self::find_in(rank, offset, &|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// The rank, if any was given. An address list needs it before there is a cluster.
    pub fn rank(&self) -> Option<usize> {
        Some(self.source?.value.saturating_add(self.offset.map_or(0, |offset| offset.value)))
    }

    /// The rank, provided that it is a CPU rank of `cluster`.
    pub fn rank_in(&self, cluster: &Cluster) -> Result<usize, ClusterError> {
        let size = cluster.ranks.len();
        let cpus: Vec<_> = (0..size).filter(|&rank| cluster.ranks[rank].kind == RankKind::Cpu).collect();
        let reason = match (self.rank(), &cpus[..]) {
            (Some(rank), _) if cpus.contains(&rank) => return Ok(rank),
            (None, &[only]) => return Ok(only),
            (None, _) => format!(
                "the rank of this process is unknown: give --rank, set {RANK_VARIABLE}, \
                 or start it with `accl run`, mpirun, srun or torchrun"
            ),
            (Some(rank), _) if rank >= size => {
                format!("{self} gives rank {rank}, but the cluster ends at rank {}", size.saturating_sub(1))
            }
            (Some(rank), []) => format!("{self} gives rank {rank}, but every rank of the cluster is an FPGA"),
            (Some(rank), [first, ..]) if self.source.is_some_and(|source| source.is_explicit()) => {
                format!("{self} gives rank {rank}, which is an FPGA; the first CPU is rank {first}")
            }
            (Some(rank), [first, ..]) => format!(
                "{self} gives rank {rank}, which is an FPGA; the first CPU is rank {first}. \
                 CPU ranks that are launched as a job of their own need --rank-offset or {RANK_OFFSET_VARIABLE}"
            ),
        };
        Err(ClusterError::new(reason))
    }

    fn find_in(rank: Option<usize>, offset: Option<usize>, env: Environment) -> Result<Self, ClusterError> {
        let given = |flag: Option<usize>, name, variable| match flag {
            Some(value) => Ok(Some(Setting { name, value })),
            None => Setting::read(variable, env),
        };
        let offset = given(offset, "--rank-offset", RANK_OFFSET_VARIABLE)?.filter(|offset| offset.value != 0);
        let claim = match given(rank, "--rank", RANK_VARIABLE)? {
            Some(source) => {
                if let Some(offset) = offset {
                    tracing::warn!("{offset} is not added to {source}: it applies to a launcher's rank only");
                }
                Self { source: Some(source), offset: None }
            }
            None => Self { source: launcher(env)?, offset },
        };
        tracing::debug!("the rank comes from {claim}");
        Ok(claim)
    }
}

impl fmt::Display for RankClaim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.source, self.offset) {
            (Some(source), Some(offset)) => write!(f, "{source} plus {offset}"),
            (Some(source), None) => write!(f, "{source}"),
            (None, _) => f.write_str("the cluster file alone"),
        }
    }
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A flag or variable with its value.
#[derive(Clone, Copy, Debug)]
struct Setting {
    name: &'static str,
    value: usize,
}

impl Setting {
    /// Whether it names the rank outright, so that no offset applies.
    fn is_explicit(self) -> bool {
        ["--rank", RANK_VARIABLE].contains(&self.name)
    }

    fn read(name: &'static str, env: Environment) -> Result<Option<Self>, ClusterError> {
        let Some(text) = env(name).filter(|text| !text.trim().is_empty()) else { return Ok(None) };
        match text.trim().parse() {
            Ok(value) => Ok(Some(Self { name, value })),
            Err(_) => Err(ClusterError::new(format!("{name} is {}, not a number from 0 up", quoted(&text)))),
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.value)
    }
}

/// The rank that the innermost launcher gave.
fn launcher(env: Environment) -> Result<Option<Setting>, ClusterError> {
    let first_of =
        |names: &[&'static str]| names.iter().find_map(|name| Setting::read(name, env).transpose());
    let torch = Setting::read("RANK", env)?;
    let mpi = first_of(&["OMPI_COMM_WORLD_RANK", "PMI_RANK"]).transpose()?;
    // Schedulers and scripts set RANK too, so only torchrun's own is sure to be the inner one.
    if let (Some(torch), Some(mpi)) = (torch, mpi)
        && torch.value != mpi.value
        && env("TORCHELASTIC_RUN_ID").is_none()
    {
        return Err(ClusterError::new(format!(
            "{torch} and {mpi} disagree: unset one, or set {RANK_VARIABLE}"
        )));
    }
    torch.or(mpi).map_or_else(|| Setting::read("SLURM_PROCID", env), |source| Ok(Some(source)))
}

#[cfg(test)]
mod tests {
    use super::super::{ClusterBuilder, TransportKind};
    use super::*;

    /// The outcome in a cluster of four whose `cpus` are given, under `variables` such as `A=1 B=2`.
    fn rank(cpus: &[usize], flag: Option<usize>, variables: &str) -> Result<usize, String> {
        let builder = ClusterBuilder::new().transport(TransportKind::Tcp).cpu_ranks(cpus.to_vec());
        let cluster = builder.parse(&"127.0.0.1\n".repeat(4)).unwrap();
        let env = |name: &str| {
            variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        RankClaim::find_in(flag, None, &env)
            .and_then(|claim| claim.rank_in(&cluster))
            .map_err(|e| e.to_string())
    }

    #[test]
    fn the_innermost_source_counts() {
        for (flag, variables, expected) in [
            (Some(3), "ACCL_RANK=1 RANK=2", 3),
            (None, "ACCL_RANK=1 RANK=x ACCL_RANK_OFFSET=2", 1),
            (None, "ACCL_RANK= SLURM_PROCID=2", 2),
            (None, "OMPI_COMM_WORLD_RANK=3 SLURM_PROCID=0", 3),
            (None, "PMI_RANK=1 SLURM_PROCID=0 ACCL_RANK_OFFSET=2", 3),
            (None, "RANK=2 SLURM_PROCID=1", 2),
            (None, "RANK=2 PMI_RANK=1 TORCHELASTIC_RUN_ID=none", 2),
        ] {
            assert_eq!(rank(&[0, 1, 2, 3], flag, variables), Ok(expected), "{variables}");
        }
    }

    #[test]
    fn the_only_cpu_needs_no_source() {
        assert_eq!(rank(&[2], None, ""), Ok(2));
    }

    #[test]
    fn errors_name_the_source() {
        for (variables, expected) in [
            ("", "the rank of this process is unknown"),
            ("ACCL_RANK=-1", "ACCL_RANK is \"-1\""),
            ("SLURM_PROCID=0", "SLURM_PROCID=0 gives rank 0, which is an FPGA; the first CPU is rank 2"),
            ("PMI_RANK=2 ACCL_RANK_OFFSET=2", "PMI_RANK=2 plus ACCL_RANK_OFFSET=2 gives rank 4, but"),
            ("RANK=2 OMPI_COMM_WORLD_RANK=3", "RANK=2 and OMPI_COMM_WORLD_RANK=3 disagree"),
        ] {
            let error = rank(&[2, 3], None, variables).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
        for (variables, helps) in [("SLURM_PROCID=0", true), ("ACCL_RANK=0", false)] {
            assert_eq!(rank(&[2, 3], None, variables).unwrap_err().contains("--rank-offset"), helps);
        }
    }
}
