//! A shard on the CPU, which answers each step before it reads the next.

use std::io;

use penstock_kernels::Backend;
use penstock_kernels::cpu::{Cpu, Isa, ShmCollectives};
use penstock_kernels::reference::Reference;
use penstock_protocol::{Extras, LoadError, Ready, Setup};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::{Link, Loaded, answer_passages, begin, finish, load_error, open_models, shared_file};

const REFERENCE: &str = "reference";

pub(super) fn converse(link: &mut Link) -> io::Result<()> {
    let (setup, extras): (Setup, Extras) = link.frame.receive_pair(&mut link.socket)?;
    match (setup.compute.kernels.as_deref(), &setup.peers) {
        (Some(REFERENCE), None) => run(link, &setup, &extras, Ok((Reference, REFERENCE))),
        (Some(REFERENCE), Some(_)) => {
            let error =
                LoadError::new("the reference kernels run on one shard", "Leave out --num-shard, or --kernels.");
            run::<Reference>(link, &setup, &extras, Err(error))
        }
        _ => run(link, &setup, &extras, cpu(&setup)),
    }
}

fn cpu(Setup { compute, peers, .. }: &Setup) -> Result<(Cpu, &'static str), LoadError> {
    let isa = instruction_set(compute.kernels.as_deref())?;
    if !compute.cores.is_empty() {
        let mut cores = CpuSet::new();
        compute.cores.iter().for_each(|&core| cores.set(core));
        // The compute threads inherit it. It only makes them faster, so a system that refuses is no error.
        _ = sched_setaffinity(None, &cores);
    }
    let cpu = Cpu::new(isa, compute.threads).map_err(load_error)?;
    let Some(peers) = peers else { return Ok((cpu, isa.name())) };
    Ok((
        cpu.with_collectives(ShmCollectives::new(&shared_file(peers)?, peers.rank, peers.ranks).map_err(load_error)?),
        isa.name(),
    ))
}

fn instruction_set(wanted: Option<&str>) -> Result<Isa, LoadError> {
    let Some(name) = wanted else { return Ok(Isa::best()) };
    Isa::named(name).ok_or_else(|| {
        let names: Vec<&str> = Isa::available().into_iter().map(Isa::name).chain([REFERENCE]).collect();
        LoadError::new(
            format!("this processor has no `{name}` kernels"),
            format!("Unset PENSTOCK_KERNELS, or set it to one of: {}.", names.join(", ")),
        )
    })
}

fn run<B: Backend>(
    link: &mut Link,
    setup: &Setup,
    extras: &Extras,
    backend: Result<(B, &str), LoadError>,
) -> io::Result<()> {
    let loaded = backend.and_then(|(backend, kernels)| {
        let (model, draft) = open_models(setup, extras)?;
        Ok((Loaded::new(backend, &model, draft.as_ref(), setup)?, Ready { kernels: kernels.to_owned() }))
    });
    link.send(&loaded.as_ref().map(|(_, ready)| ready))?;
    let mut worker = match loaded {
        Ok((Loaded::Generator(worker), _)) => *worker,
        Ok((Loaded::Encoder(encoder), _)) => return answer_passages(*encoder, link),
        Err(_) => return Ok(()),
    };
    loop {
        let step = link.receive()?;
        begin(&mut worker, step, link)?;
        finish(&mut worker, link)?;
    }
}
