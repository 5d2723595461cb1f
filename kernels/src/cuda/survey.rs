//! Whether this machine's GPUs can serve, and if not, why not.

use super::blas::CublasLt;
use super::driver::{Card, Driver};
use super::module::{TOOLKIT, Toolkit};
use super::nccl::Nccl;
use super::presence::Presence;
use crate::Error;

const LEAST_CAPABILITY: Version = (8, 0);

type Version = (u32, u32);

#[derive(Clone, Debug)]
pub struct Unavailable {
    pub cause: String,
    pub remedy: String,
    pub presence: Presence,
}

/// The first `shards` cards. It makes no context, so it takes none of their memory.
pub fn survey(shards: usize) -> Result<Vec<Card>, Unavailable> {
    let (driver, version, mut cards) = find_cards().map_err(not_found)?;
    let Some(toolkit) = TOOLKIT else {
        return Err(Unavailable {
            cause: format!("this build has no GPU kernels, so it cannot use the {}", cards[0].name),
            remedy: "Build it with `kernels/cuda/build`, or use the image.".into(),
            presence: Presence::Withheld,
        });
    };
    let unavailable = |(cause, remedy): (String, String)| Unavailable { cause, remedy, presence: Presence::Given };
    if let Some(fault) = misfit(&cards, shards, version, toolkit) {
        return Err(unavailable(fault));
    }
    let missing = |error: Error, [for_12, for_13]: [&str; 2]| {
        let package = if version.0 < 13 { for_12 } else { for_13 };
        let remedy = format!(
            "Install CUDA's libraries or the Python package {package}, and put the folder that has them on LD_LIBRARY_PATH."
        );
        unavailable((error.to_string(), remedy))
    };
    CublasLt::get(driver).map_err(|error| missing(error, ["nvidia-cublas-cu12", "nvidia-cublas"]))?;
    if shards > 1 {
        Nccl::get().map_err(|error| missing(error, ["nvidia-nccl-cu12", "nvidia-nccl-cu13"]))?;
    }
    cards.truncate(shards);
    Ok(cards)
}

/// What compiled this build's kernels, and for which cards. A build without nvcc has none.
pub fn describe_kernels() -> Option<String> {
    TOOLKIT.map(|Toolkit { version: (major, minor), capabilities }| {
        let targets: Vec<_> = capabilities.iter().map(|(major, minor)| format!("sm_{major}{minor}")).collect();
        format!("CUDA {major}.{minor} kernels for {}", targets.join(", "))
    })
}

fn find_cards() -> crate::Result<(&'static Driver, Version, Vec<Card>)> {
    let driver = Driver::get()?;
    driver.start()?;
    match driver.count()? {
        0 => Err(Error::Gpu("the driver lists none".into())),
        count => Ok((driver, driver.version()?, (0..count).map(|index| driver.card(index)).collect::<Result<_, _>>()?)),
    }
}

fn not_found(error: Error) -> Unavailable {
    let presence = Presence::here(Driver::get().is_ok_and(Driver::is_at_odds_with_a_card));
    let (cause, remedy) = match presence {
        Presence::Absent => (
            "no GPU is found",
            "Check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES does not hide it. A container needs --gpus all.",
        ),
        Presence::Withheld => (
            "this machine has an NVIDIA card, which this process has not been given",
            "A container needs --gpus all, and the host needs NVIDIA's driver.",
        ),
        Presence::Given => (
            "the driver cannot reach this machine's NVIDIA card",
            "Check that nvidia-smi works, and that CUDA_VISIBLE_DEVICES names a card that it lists. A driver that was \
             updated needs a reboot, and a container needs `compute` among NVIDIA_DRIVER_CAPABILITIES.",
        ),
    };
    // A build without kernels was never meant for the card, whatever state that is in.
    let presence = if TOOLKIT.is_none() { presence.min(Presence::Withheld) } else { presence };
    Unavailable { cause: format!("{cause}: {error}"), remedy: remedy.into(), presence }
}

/// A cause and a remedy.
fn misfit(cards: &[Card], shards: usize, driver: Version, toolkit: Toolkit) -> Option<(String, String)> {
    let (built, runs) = (toolkit.version, format!("the driver runs CUDA {}.{}", driver.0, driver.1));
    for Card { name, capability: capability @ (major, minor), .. } in cards.iter().take(shards) {
        let card = format!("the {name} has compute capability {major}.{minor}");
        if *capability < LEAST_CAPABILITY {
            let remedy = "Use an A100, an A10, an L4 or a later card.";
            return Some((format!("{card}, and the kernels need 8.0 or later"), remedy.into()));
        }
        let has_machine_code = toolkit.capabilities.iter().any(|code| code.0 == *major && code.1 <= *minor);
        if !has_machine_code && driver < built {
            let cause = format!("{card}, for which the kernels are PTX of CUDA {}.{}, and {runs}", built.0, built.1);
            return Some((cause, "Update the driver.".into()));
        }
    }
    if driver.0 < built.0 {
        let remedy = match driver.0 {
            12 => {
                "Update the driver to 580 or later, or use the build for CUDA 12: the image whose tag ends in -cuda12, \
                 or `PENSTOCK_CUDA=12 kernels/cuda/build`."
            }
            _ => "Update the driver to 580 or later.",
        };
        let on_sagemaker = "On SageMaker, InferenceAmiVersion chooses the driver.";
        return Some((format!("the kernels need CUDA {}, and {runs}", built.0), format!("{remedy} {on_sagemaker}")));
    }
    (shards > cards.len()).then(|| {
        let cause = format!("--num-shard is {shards}, and each shard needs a GPU, of which there are {}", cards.len());
        (cause, "Lower --num-shard, or let the process see more GPUs.".into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const CUDA_12: Toolkit = Toolkit { version: (12, 6), capabilities: &[(8, 0), (9, 0)] };
    const CUDA_13: Toolkit = Toolkit { version: (13, 2), capabilities: &[(8, 0), (9, 0), (10, 0), (12, 0)] };

    fn fault(capability: Version, driver: Version, toolkit: Toolkit) -> Option<String> {
        let cards = [Card { name: "card".into(), capability, total_bytes: 24 << 30 }];
        misfit(&cards, 1, driver, toolkit).map(|(cause, remedy)| format!("{cause}. {remedy}"))
    }

    #[test]
    fn machine_code_runs_on_any_driver_of_its_major_version_and_ptx_only_on_a_new_one() {
        for capability in [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)] {
            assert_eq!(fault(capability, (13, 0), CUDA_13), None);
        }
        assert!(fault((13, 0), (13, 0), CUDA_13).unwrap().contains("PTX of CUDA 13.2"));
        assert_eq!(fault((13, 0), (13, 2), CUDA_13), None);
    }

    #[test]
    fn an_old_driver_is_sent_to_the_build_that_serves_it() {
        assert!(fault((8, 6), (12, 2), CUDA_13).unwrap().contains("-cuda12"));
        assert_eq!([(12, 0), (12, 2), (13, 0)].map(|driver| fault((8, 6), driver, CUDA_12)), [None, None, None]);
        for toolkit in [CUDA_12, CUDA_13] {
            assert!(!fault((8, 6), (11, 4), toolkit).unwrap().contains("-cuda12"));
        }
    }
}
