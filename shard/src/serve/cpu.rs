//! Starts a worker on the CPU.

use penstock_kernels::Backend;
use penstock_kernels::cpu::{Cpu, Isa, ShmCollectives};
use penstock_kernels::reference::Reference;
use penstock_protocol::{Compute, LoadError, Setup};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::setup::{load_error, open_models, shared_file};
use crate::Worker;

pub(super) const REFERENCE: &str = "reference";

pub(super) fn load_reference(setup: &Setup) -> Result<(Worker<Reference>, &'static str), LoadError> {
    if setup.peers.is_some() {
        return Err(LoadError::new("the reference kernels run on one shard", "Leave out --num-shard, or --kernels."));
    }
    Ok((worker(Reference, setup)?, REFERENCE))
}

/// Returns the worker, and the name of its instruction set.
pub(super) fn load(setup: &Setup, compute: &Compute) -> Result<(Worker<Cpu>, &'static str), LoadError> {
    let isa = instruction_set(compute.kernels.as_deref())?;
    if !compute.cores.is_empty() {
        let mut cores = CpuSet::new();
        compute.cores.iter().for_each(|&core| cores.set(core));
        // The compute threads inherit it. It only makes them faster, so a system that refuses is no error.
        _ = sched_setaffinity(None, &cores);
    }
    let mut cpu = Cpu::new(isa, compute.threads).map_err(load_error)?;
    if let Some(peers) = &setup.peers {
        let collectives = ShmCollectives::new(&shared_file(peers)?, peers.rank, peers.ranks).map_err(load_error)?;
        cpu = cpu.with_collectives(collectives);
    }
    Ok((worker(cpu, setup)?, isa.name()))
}

fn instruction_set(wanted: Option<&str>) -> Result<Isa, LoadError> {
    let Some(name) = wanted else { return Ok(Isa::best()) };
    let isa = Isa::named(name).ok_or_else(|| {
        let names: Vec<&str> = Isa::available().into_iter().map(Isa::name).chain([REFERENCE]).collect();
        LoadError::new(
            format!("this processor has no `{name}` kernels"),
            format!("Leave out --kernels and PENSTOCK_KERNELS, or name one of: {}.", names.join(", ")),
        )
    })?;
    match isa.passes_self_check().map_err(load_error)? {
        true => Ok(isa),
        false => Err(LoadError::new(
            format!("the `{name}` kernels give wrong results on this processor"),
            "Leave out --kernels and PENSTOCK_KERNELS, so that others are chosen, and report this fault.",
        )),
    }
}

fn worker<B: Backend>(backend: B, setup: &Setup) -> Result<Worker<B>, LoadError> {
    let ((model, draft), rank) = (open_models(setup)?, setup.peers.as_ref().map(|peers| peers.rank));
    let mut worker = Worker::new(backend, &model, draft.as_ref(), setup.size, rank).map_err(load_error)?;
    setup.vision.map_or(Ok(()), |vision| worker.load_tower(&model, vision)).map_err(load_error)?;
    Ok(worker)
}
