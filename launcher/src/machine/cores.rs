//! How the shards divide the processor.

use std::num::NonZeroUsize;

use penstock_protocol::Compute;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::cli::flags::ComputeFlags;

/// The threads of all a model's shards, or on the command line of all the models.
pub fn threads(flags: &ComputeFlags) -> usize {
    flags.threads.map_or_else(usable_cores, usize::from)
}

/// The threads and cores of each shard.
pub fn divide(flags: &ComputeFlags, shards: usize) -> Vec<Compute> {
    let threads = threads(flags);
    // On a machine of several NUMA nodes, a shard that keeps to one reads its weights from its own memory. That is
    // done only if the shards fill the nodes evenly.
    let nodes = Some(numa_nodes()).filter(|nodes| nodes.len() > 1 && shards.is_multiple_of(nodes.len()));
    let compute = |rank: usize| Compute {
        prefaults: true,
        kernels: flags.kernels.clone(),
        threads: (threads * (rank + 1) / shards - threads * rank / shards).max(1),
        cores: nodes.as_ref().map_or(Vec::new(), |nodes| nodes[rank % nodes.len()].clone()),
    };
    (0..shards).map(compute).collect()
}

/// A core's second hardware thread adds nothing to arithmetic that keeps the first one busy.
pub fn usable_cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    // A small virtual machine's cores may be listed as threads of one core, and still be worth using.
    allowed.min(sysinfo::System::physical_core_count().unwrap_or(allowed).max(4))
}

/// Each node's cores that this process may use.
fn numa_nodes() -> Vec<Vec<usize>> {
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let list = |file: String| {
        numbers(&std::fs::read_to_string(format!("/sys/devices/system/node/{file}")).unwrap_or_default())
    };
    let usable = |core: &usize| *core < CpuSet::MAX_CPU && allowed.is_set(*core);
    let cores = |node: usize| list(format!("node{node}/cpulist")).into_iter().filter(usable).collect::<Vec<_>>();
    list("online".into()).into_iter().map(cores).filter(|cores| !cores.is_empty()).collect()
}

/// Parses a list in the kernel's form, such as `0-3,8`.
fn numbers(list: &str) -> Vec<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    #[test]
    fn the_kernels_lists_are_read() {
        assert_eq!(super::numbers("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        assert!(super::numbers("\n").is_empty());
    }

    #[test]
    fn threads_are_divided_and_no_shard_goes_without() {
        let threads = |flags: &str, shards| {
            let cli = crate::cli::Cli::parse_from(["penstock"].into_iter().chain(flags.split(' ')));
            super::divide(&cli.flags.engine.compute, shards).iter().map(|compute| compute.threads).collect::<Vec<_>>()
        };
        assert_eq!(threads("--threads 8", 3), [2, 3, 3]);
        assert_eq!(threads("--threads 2", 3), [1, 1, 1]);
    }
}
