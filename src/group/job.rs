//! What the environment of `mpirun` or `srun` says of a job.

use std::net::Ipv4Addr;

use twox_hash::XxHash3_64;

use super::builder::check_place;
use crate::message::Rank;
use crate::{Error, Result};

pub const ROOT_VARIABLE: &str = "MLX5_DIRECT_ROOT";
/// Below the ports that Linux hands out by itself.
const PORTS: std::ops::Range<u64> = 20_000..32_000;

/// The variables of one kind of launcher.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    /// The job is on one host if this equals the size.
    local_size: &'static str,
    /// Together they tell the job from others.
    job: &'static [&'static str],
}

/// `mpirun` inside an allocation leaves Slurm's variables set, so those come last.
const LAUNCHERS: [Launcher; 3] = [
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_size: "MPI_LOCALNRANKS",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_NTASKS",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

#[derive(Debug, PartialEq)]
pub struct Job {
    pub rank: Rank,
    pub size: usize,
    pub name: String,
    pub root: String,
    pub on_one_host: bool,
}

impl Job {
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text = |name: &str| {
            let value = variable(name).map(|value| value.trim().to_owned());
            value.filter(|value| !value.is_empty())
        };
        let number = |name: &str| -> Result<u32> {
            let value = text(name).unwrap_or_default();
            let wrong = |_| Error::invalid(format!("{name} is {value:?}, and not a number"));
            value.parse().map_err(wrong)
        };
        let launcher = LAUNCHERS.iter().find(|it| text(it.rank).is_some());
        let launcher = launcher.ok_or_else(|| {
            Error::invalid(
                "none of OMPI_COMM_WORLD_RANK, PMI_RANK and SLURM_PROCID is set; start the program with mpirun or srun",
            )
        })?;
        let (rank, size) = (Rank::new(number(launcher.rank)?), number(launcher.size)?);
        check_place(rank, size as usize)?;
        let name: Vec<String> = launcher.job.iter().filter_map(|name| text(name)).collect();
        let name = name.join(".");
        let port = PORTS.start + XxHash3_64::oneshot(name.as_bytes()) % (PORTS.end - PORTS.start);
        let on_one_host = size == 1 || number(launcher.local_size).is_ok_and(|local| local == size);
        // `mpirun` inside an allocation has a step too, but that of its daemons.
        let step =
            text("SLURM_STEP_NODELIST").filter(|_| number("SLURM_PROCID").ok() == Some(rank.get()));
        let step = step.filter(|_| {
            number("SLURM_NTASKS").ok() == Some(size) && launcher.rank != LAUNCHERS[0].rank
        });
        let root = match (text(ROOT_VARIABLE), step) {
            (Some(root), _) if root.contains(':') => root,
            (Some(host), _) => format!("{host}:{port}"),
            (None, _) if on_one_host => format!("{}:{port}", Ipv4Addr::LOCALHOST),
            (None, Some(hosts)) => format!("{}:{port}", first_host(&hosts)),
            (None, None) => {
                return Err(Error::invalid(format!(
                    "the launcher does not say where rank 0 runs; set {ROOT_VARIABLE} to its HOST or HOST:PORT"
                )));
            }
        };
        Ok(Self {
            rank,
            size: size as usize,
            name,
            root,
            on_one_host,
        })
    }
}

/// Of a Slurm host list such as `rack[2-3]n[07,09],login`.
fn first_host(list: &str) -> String {
    let (mut host, mut inside, mut skipping) = (String::new(), false, false);
    for letter in list.chars() {
        match letter {
            '[' => inside = true,
            ']' => (inside, skipping) = (false, false),
            ',' | '-' if inside => skipping = true,
            ',' => break,
            _ if skipping => {}
            _ => host.push(letter),
        }
    }
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(variables: &str) -> Result<Job> {
        Job::read(|name| {
            let mut pairs = variables.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    #[test]
    fn srun_meets_at_the_first_host_of_the_step() {
        for (list, host) in [
            ("gpu-a[07-12,15],login", "gpu-a07"),
            ("rack[2-3]n[1,4]", "rack2n1"),
            ("left,right", "left"),
        ] {
            let variables = "SLURM_PROCID=3;SLURM_NTASKS= 8 ;SLURM_STEP_TASKS_PER_NODE=4(x2)";
            let job = job(&format!("{variables};SLURM_STEP_NODELIST={list}")).unwrap();
            assert_eq!((job.rank, job.size), (Rank::new(3), 8));
            assert_eq!(job.root.split_once(':').unwrap().0, host);
        }
    }

    #[test]
    fn jobs_get_ports_of_their_own() {
        let root = |id| job(&format!("SLURM_PROCID=0;SLURM_NTASKS=1;SLURM_JOB_ID={id}"));
        assert_ne!(root(41).unwrap().root, root(42).unwrap().root);
    }

    #[test]
    fn mpirun_over_several_hosts_needs_the_root() {
        let spread = "OMPI_COMM_WORLD_RANK=1;OMPI_COMM_WORLD_SIZE=4;OMPI_COMM_WORLD_LOCAL_SIZE=2";
        assert!(job(spread).unwrap_err().to_string().contains(ROOT_VARIABLE));
        let job = job(&format!("{spread};{ROOT_VARIABLE}= head:7000 ")).unwrap();
        assert_eq!(job.root, "head:7000");
    }

    #[test]
    fn a_bad_environment_is_refused_by_name() {
        for (variables, phrase) in [
            ("", "mpirun or srun"),
            ("PMI_RANK=one;PMI_SIZE=2", "PMI_RANK is \"one\""),
            ("PMI_RANK=2;PMI_SIZE=2", "no rank 2 in a group of 2"),
        ] {
            assert!(job(variables).unwrap_err().to_string().contains(phrase));
        }
    }
}
