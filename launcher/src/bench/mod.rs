//! `penstock bench`: how fast one shard prefills and decodes, beside what its device can do; or how a server at a
//! URL bears a load.

mod local;
mod modes;
mod peaks;
mod profile;
mod report;
mod url;

use std::num::NonZeroU16;
use std::path::PathBuf;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use penstock_protocol::LoadError;

pub use self::modes::{misplaced_flag, without_unused_variables};
pub use self::report::{Figures, Report};
use self::url::UrlFlags;
use crate::checked::{Checked, Need};
use crate::flags::ModelFlags;
use crate::limits::Machine;
use crate::offline::{Device, DeviceFlags, Shape, unflagged};

const MOST_SEQUENCES: u64 = 4096;
const MOST_TOKENS: u64 = 1 << 20;

#[derive(Args)]
pub struct BenchFlags {
    /// Random weights of this shape, in place of --model-id.
    #[arg(long, conflicts_with = "model_id")]
    shape: Option<Shape>,
    /// Give the shape this many layers in each stack, in place of its own number.
    #[arg(long, requires = "shape", value_parser = count(1024))]
    layers: Option<usize>,
    /// Just these sizes, as in 1x8000,64x1024, in place of every batch size with every length.
    #[arg(long, value_delimiter = ',', value_parser = size, conflicts_with_all = ["batch_sizes", "lengths"])]
    sizes: Vec<(usize, usize)>,
    /// Sequences at once [default: 1,16,64 on a GPU, 1,8 on the CPU].
    #[arg(long, value_delimiter = ',', value_parser = count(MOST_SEQUENCES))]
    batch_sizes: Vec<usize>,
    /// Tokens in each prompt or source [default: 128,512,2000 on a GPU, 32,256 on the CPU].
    #[arg(long, value_delimiter = ',', value_parser = count(MOST_TOKENS))]
    lengths: Vec<usize>,
    /// Decode steps after each prefill.
    #[arg(long, default_value = "32", value_parser = count(1 << 14))]
    decode_steps: usize,
    /// A prefill step takes as many whole prompts as fit in this, and at least one.
    #[arg(long, default_value = "8192", value_parser = count(MOST_TOKENS))]
    prefill_tokens: usize,
    /// Timed rounds of each size, after one to warm up. Their median is reported.
    #[arg(long, default_value = "3")]
    rounds: NonZeroU16,
    /// Measure a GPU's kernels that give a row the same result in any batch.
    #[arg(long)]
    batch_invariant: bool,
    /// Run each size once more on a GPU, and give the time of each kernel.
    #[arg(long)]
    profile: bool,
    /// Also write the JSON object to this file after each size, so that a run that is cut short leaves its figures.
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten, next_help_heading = "Model")]
    model: ModelFlags,
    #[command(flatten, next_help_heading = "A server under load")]
    server: UrlFlags,
}

fn count(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

fn size(text: &str) -> Result<(usize, usize), String> {
    let number = |text: &str, most: u64| text.parse().ok().filter(|number| (1..=most as usize).contains(number));
    let size =
        text.split_once('x').and_then(|(batch, length)| number(batch, MOST_SEQUENCES).zip(number(length, MOST_TOKENS)));
    size.ok_or_else(|| format!("write up to {MOST_SEQUENCES} sequences and up to {MOST_TOKENS} tokens, as in 64x1024"))
}

pub fn run(flags: &BenchFlags) -> Result<(), LoadError> {
    if let Some(url) = &flags.server.url {
        return url::run(url, &flags.server, flags.json);
    }
    let device = flags.device.device()?;
    if flags.profile && !matches!(device, Device::Cuda) {
        return Err(LoadError::new("--profile times a GPU's kernels, and the device is the CPU", "Leave it out."));
    }
    match (flags.shape, flags.model.model_id.as_deref()) {
        (Some(shape), _) => {
            let model = shape.model_with(flags.layers, flags.model.precision())?.quantized(flags.model.quantization()?);
            local::run(flags, device, &shape.name_with(flags.layers), model)
        }
        (None, None | Some("")) => Err(LoadError::new(
            "no model is named",
            "Give --model-id a hub id, a folder or an archive, or give --shape a name such as llama-3-8b. To \
             measure a running server, give --url.",
        )),
        (None, Some(_)) => {
            // Memory is weighed later, for each size by itself.
            let machine = Machine { memory: usize::MAX, shards: 1, on_gpu: false };
            // An unpacked archive lasts as long as its source.
            let Checked { id, model, source: _source, .. } =
                Checked::read(&flags.model, &unflagged(), Need::Values, machine)?;
            if model.output().is_some() {
                let cause = format!("{id} has only an encoder, and `bench` measures the generation of text");
                return Err(LoadError::new(cause, "Serve it, and time its requests with any HTTP load tool."));
            }
            local::run(flags, device, &id, model)
        }
    }
}

/// Times `work` once to warm up and then for each round, and gives the median of each of the times that it returns.
fn medians<const N: usize, E>(
    rounds: NonZeroU16,
    mut work: impl FnMut() -> Result<[f64; N], E>,
) -> Result<[f64; N], E> {
    work()?;
    let mut times = (0..rounds.get()).map(|_| work()).collect::<Result<Vec<_>, E>>()?;
    Ok(std::array::from_fn(|index| {
        times.sort_by(|a, b| a[index].total_cmp(&b[index]));
        f64::midpoint(times[(times.len() - 1) / 2][index], times[times.len() / 2][index])
    }))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_warm_up_is_left_out_of_the_medians() {
        let medians = |rounds: u16| {
            let mut times = [[99.0, 99.0], [3.0, 10.0], [1.0, 50.0], [8.0, 20.0], [2.0, 40.0]].into_iter();
            super::medians(rounds.try_into().unwrap(), || times.next().ok_or(())).unwrap()
        };
        assert_eq!([medians(1), medians(3), medians(4)], [[3.0, 10.0], [3.0, 20.0], [2.5, 30.0]]);
    }
}
