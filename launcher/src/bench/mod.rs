//! `penstock bench`: how fast one shard prefills and decodes, beside what its device can do; or how a server at a
//! URL bears a load.

mod local;
mod modes;
mod peaks;
mod report;
mod url;

use std::num::NonZeroU16;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use penstock_protocol::LoadError;

pub use self::modes::{misplaced_flag, without_unused_variables};
use self::url::UrlFlags;
use crate::checked::{Checked, Need};
use crate::flags::ModelFlags;
use crate::limits::Machine;
use crate::offline::{DeviceFlags, Shape, unflagged};

#[derive(Args)]
pub struct BenchFlags {
    /// Random weights of this shape, in place of --model-id.
    #[arg(long, conflicts_with = "model_id")]
    shape: Option<Shape>,
    /// Sequences at once [default: 1,16,64 on a GPU, 1,8 on the CPU].
    #[arg(long, value_delimiter = ',', value_parser = count(4096))]
    batch_sizes: Vec<usize>,
    /// Tokens in each prompt or source [default: 128,512,2000 on a GPU, 32,256 on the CPU].
    #[arg(long, value_delimiter = ',', value_parser = count(1 << 20))]
    lengths: Vec<usize>,
    /// Decode steps after each prefill.
    #[arg(long, default_value = "32", value_parser = count(1 << 14))]
    decode_steps: usize,
    /// A prefill step takes as many whole prompts as fit in this, and at least one.
    #[arg(long, default_value = "8192", value_parser = count(1 << 20))]
    prefill_tokens: usize,
    /// Timed rounds of each size, after one to warm up. Their median is reported.
    #[arg(long, default_value = "3")]
    rounds: NonZeroU16,
    /// Measure a GPU's kernels that give a row the same result in any batch.
    #[arg(long)]
    batch_invariant: bool,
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

pub fn run(flags: &BenchFlags) -> Result<(), LoadError> {
    if let Some(url) = &flags.server.url {
        return url::run(url, &flags.server, flags.json);
    }
    let device = flags.device.device()?;
    match (flags.shape, flags.model.model_id.as_deref()) {
        (Some(shape), _) => {
            let model = shape.model(flags.model.precision())?.quantized(flags.model.quantization()?);
            local::run(flags, device, &shape.name(), model)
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
