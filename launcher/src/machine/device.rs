//! Whether the server computes on the CPU or on GPUs, and on how many shards.

use penstock_kernels::cuda::{Card, Presence, Unavailable, survey};
use penstock_model::Machine;
use penstock_protocol::LoadError;
use tracing::{info, warn};

use super::cgroup::Cgroup;
use super::cores::usable_cores;
use crate::cli::flags::{ComputeFlags, Device, DeviceFlags};

const DEFAULT_MEMORY_FRACTION: f64 = 0.9;

/// The machine, and its name in TGI's form. It blocks while it loads NVIDIA's libraries.
pub fn choose(flags: &ComputeFlags) -> Result<(Machine, String), LoadError> {
    let cards = cards(flags)?;
    let machine = match &cards {
        Some(cards) => {
            let smallest = cards.iter().map(|card| card.total_bytes).min().unwrap_or(0);
            Machine { memory: (smallest as f64 * memory_fraction(flags)?) as usize, shards: cards.len(), on_gpu: true }
        }
        None => Machine { memory: available_memory(), shards: flags.num_shard.map_or(1, usize::from), on_gpu: false },
    };
    if let Some(sharded) = flags.sharded.filter(|&sharded| sharded != (machine.shards > 1)) {
        let cause = format!("--sharded is {sharded}, and --num-shard is {}", machine.shards);
        return Err(LoadError::new(cause, "Leave out --sharded, and give only --num-shard."));
    }
    let first = cards.iter().flatten().next();
    Ok((
        machine,
        first.map_or("cpu".into(), |card| format!("{}-{}", machine.shards, card.name.replace(' ', "-").to_lowercase())),
    ))
}

/// The one device that `bench` or `selftest` runs on.
pub fn choose_one(flags: &DeviceFlags) -> Result<penstock_tools::Device, LoadError> {
    let cpu = penstock_tools::Device::Cpu { threads: flags.threads.map_or_else(usable_cores, usize::from) };
    if flags.device == Device::Cpu {
        return Ok(cpu);
    }
    match survey(1) {
        Ok(_) => Ok(penstock_tools::Device::Cuda),
        Err(unavailable) if flags.device == Device::Auto => fall_back(unavailable, "running").map(|()| cpu),
        Err(Unavailable { cause, remedy, .. }) => Err(LoadError::new(cause, remedy)),
    }
}

/// The GPU of each shard, or None if the CPU is to serve.
fn cards(flags: &ComputeFlags) -> Result<Option<Vec<Card>>, LoadError> {
    match (flags.device, &flags.kernels) {
        (Device::Cpu, _) => {}
        (Device::Auto, Some(kernels)) => info!("serving on the CPU: --kernels {kernels} asks for it"),
        (Device::Auto, None) => match survey_for(flags) {
            Ok(cards) => return Ok(Some(cards)),
            Err(unavailable) => fall_back(unavailable, "serving")?,
        },
        (Device::Cuda, Some(kernels)) => {
            return Err(LoadError::new(
                format!("--kernels {kernels} is for the CPU, and --device is cuda"),
                "Leave out --kernels and unset PENSTOCK_KERNELS, or serve with --device cpu.",
            ));
        }
        (Device::Cuda, None) => {
            return survey_for(flags).map(Some).map_err(|Unavailable { cause, remedy, .. }| {
                LoadError::new(
                    format!("--device cuda cannot serve: {cause}"),
                    format!("{remedy} Or serve with --device cpu."),
                )
            });
        }
    }
    Ok(None)
}

/// Whether `--device auto` may take the CPU. It may not beside a card that it was given, since a server that is healthy
/// but a hundred times too slow goes unnoticed. `doing` begins the log's line.
fn fall_back(Unavailable { cause, remedy, presence }: Unavailable, doing: &str) -> Result<(), LoadError> {
    match presence {
        Presence::Absent => info!("{doing} on the CPU: {cause}"),
        Presence::Withheld => warn!("{doing} on the CPU: {cause}. {remedy}"),
        Presence::Given => {
            let remedy = format!("{remedy} Or ask for the CPU with --device cpu.");
            return Err(LoadError::new(format!("the GPU cannot be used: {cause}"), remedy));
        }
    }
    Ok(())
}

fn survey_for(flags: &ComputeFlags) -> Result<Vec<Card>, Unavailable> {
    match (flags.num_shard, flags.sharded) {
        // As in TGI, this means all the cards.
        (None, Some(true)) => survey(2).map(|two| (3..).map_while(|count| survey(count).ok()).last().unwrap_or(two)),
        (shards, _) => survey(shards.map_or(1, usize::from)),
    }
}

/// It is read only for a GPU, so that any value is harmless on the CPU.
pub fn memory_fraction(flags: &ComputeFlags) -> Result<f64, LoadError> {
    let Some(given) = flags.cuda_memory_fraction.as_deref().filter(|given| !given.is_empty()) else {
        return Ok(DEFAULT_MEMORY_FRACTION);
    };
    given.parse().ok().filter(|&fraction| fraction > 0.0 && fraction <= 1.0).ok_or_else(|| {
        let remedy = "Give it a number above 0 and at most 1, or leave it out.";
        LoadError::new(format!("--cuda-memory-fraction is {given:?}"), remedy)
    })
}

/// The memory that this process could still take, by the machine's count and its container's.
pub fn available_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.available_memory().min(Cgroup::own().room().unwrap_or(u64::MAX)) as usize
}
