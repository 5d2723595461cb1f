//! `penstock inspect`: what serving a model would do, without loading it.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::ExitCode;

use indicatif::HumanBytes;
use penstock_model::{Machine, StackShape};
use penstock_protocol::{LoadError, Precision, Quantization};
use penstock_router::service::Task;
use serde::Serialize;
use serde_json::json;

use crate::checked::{Checked, Need};
use crate::cli::InspectFlags;

#[derive(Serialize)]
struct Report {
    ok: bool,
    model_id: String,
    sha: Option<String>,
    /// The GGUF file that was chosen.
    file: Option<String>,
    architecture: &'static str,
    task: &'static str,
    /// How a model that classifies or embeds makes its output, and how many values that has.
    readout: Option<String>,
    dimensions: Option<usize>,
    labels: Vec<String>,
    max_input_tokens: usize,
    encoder: Option<StackShape>,
    decoder: Option<StackShape>,
    /// It is there only if the model would read images.
    vision: Option<Vision>,
    vocabulary: usize,
    positions: Option<usize>,
    /// The type that the weights would be served in.
    dtype: String,
    /// The method that the checkpoint was quantized by.
    quantization: Option<&'static str>,
    memory: Vec<Memory>,
    /// The recurrent state of one sequence or snapshot, which is float32 whatever the weights are.
    state_bytes: usize,
    fallbacks: Vec<String>,
    unused_tensors: Vec<String>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Vision {
    layers: usize,
    width: usize,
    heads: usize,
    patch_size: usize,
    /// The most prompt tokens that one tile gives.
    max_tile_tokens: usize,
    /// In the type that it would be served in, and besides the model's weights.
    weight_bytes: usize,
}

#[derive(Serialize)]
struct Memory {
    dtype: String,
    weight_bytes: usize,
    cache_bytes_per_token: usize,
}

pub fn run(flags: &InspectFlags) -> ExitCode {
    // It may be asked on a smaller machine than the one that will serve, so memory is reported and not required.
    let machine = Machine { memory: usize::MAX, shards: 1, on_gpu: false };
    let report = Checked::read(&flags.model, &flags.limits, Need::Headers, machine).map(Report::of);
    let output = match &report {
        Ok(report) if flags.json => json!(report).to_string() + "\n",
        Ok(report) => report.to_text(),
        Err(LoadError { cause, remedy }) if flags.json => {
            json!({"ok": false, "cause": cause, "remedy": remedy}).to_string() + "\n"
        }
        Err(error) => return crate::logging::fatal(error),
    };
    // A reader such as `head` may have left.
    _ = std::io::stdout().write_all(output.as_bytes());
    if report.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

impl Report {
    fn of(checked: Checked) -> Self {
        let Checked { id, source, mut model, task, validator, warnings, .. } = checked;
        let output = model.output();
        let vision = model.tower().and_then(Result::ok).zip(validator.batch.images).map(|(tower, limits)| Vision {
            layers: tower.layers.len(),
            width: tower.width(),
            heads: tower.heads().num_heads,
            patch_size: tower.grid.patch,
            max_tile_tokens: limits.most_rows(),
            weight_bytes: model.tower_bytes(1)[0],
        });
        let (dtype, mut shapes, mut memory) = (model.dtype_name(), model.shapes(), Vec::new());
        let plain = [Precision::Float32, Precision::Bfloat16, Precision::Float16].map(|it| (Some(it), None));
        let quantization = model.saved_quantization().map(|saved| saved.method);
        let narrow = match quantization {
            Some(_) => vec![(None, None)],
            None => Quantization::ALL.map(|it| (None, Some(it))).into(),
        };
        for (precision, quantization) in plain.into_iter().chain(narrow) {
            model = model.in_precision(precision).quantized(quantization);
            let layout = model.cache_layout();
            let block_bytes = if task.pools() { 0 } else { model.block_bytes(1) };
            let cache_bytes_per_token = block_bytes * layout.groups.len() / layout.block_tokens;
            memory.push(Memory {
                dtype: model.dtype_name(),
                weight_bytes: model.weight_bytes(),
                cache_bytes_per_token,
            });
        }
        Self {
            ok: true,
            model_id: id,
            sha: source.sha(),
            file: source.gguf_name().map(|name| name.display().to_string()),
            architecture: model.family,
            task: task.name(),
            dimensions: if let Task::Embed(embedder) = &task { Some(embedder.dimensions) } else { None },
            labels: if let Task::Classify(classifier) = &task { classifier.labels.clone() } else { Vec::new() },
            max_input_tokens: validator.limits.input_tokens,
            decoder: shapes.pop_if(|_| model.spec.is_causal()),
            encoder: shapes.pop(),
            vision,
            vocabulary: if task.generates() { model.output_vocabulary() } else { model.input_vocabulary() },
            readout: output.map(|output| output.description),
            positions: model.positions(),
            dtype,
            quantization,
            memory,
            state_bytes: if task.generates() { model.state_bytes(1) } else { 0 },
            fallbacks: model.fallbacks().to_vec(),
            unused_tensors: model.unused_tensors().to_vec(),
            warnings,
        }
    }

    fn to_text(&self) -> String {
        let stack = |shape: Option<StackShape>| {
            shape.map(|StackShape { layers, width, heads, key_value_heads, head_size, latent_size }| {
                let keys =
                    latent_size.map_or(format!("{key_value_heads} key-value heads"), |it| format!("a latent of {it}"));
                match heads {
                    0 => format!("{layers} layers of {width}, without attention"),
                    _ => format!("{layers} layers of {width}, with {heads} heads of {head_size} and {keys}"),
                }
            })
        };
        let width = self.memory.iter().map(|memory| memory.dtype.len()).max().unwrap_or(0);
        let memory = self.memory.iter().map(|Memory { dtype, weight_bytes, cache_bytes_per_token }| {
            let [weights, cache] = [weight_bytes, cache_bytes_per_token].map(|&bytes| HumanBytes(bytes as u64));
            let cache =
                if self.readout.is_none() { format!(", and {cache} of cache for each token") } else { String::new() };
            format!("{dtype:width$}  {weights}{cache}{}", if *dtype == self.dtype { " (served)" } else { "" })
        });
        let state = (self.state_bytes > 0).then_some(HumanBytes(self.state_bytes as u64));
        let vision = self.vision.iter().map(|&Vision { layers, width, heads, max_tile_tokens, weight_bytes, .. }| {
            let weights = HumanBytes(weight_bytes as u64);
            format!("{layers} layers of {width}, with {heads} heads; {weights}, and up to {max_tile_tokens} tokens a tile")
        });
        let rows: [(&str, Vec<String>); 20] = [
            ("model", vec![self.model_id.clone()]),
            ("commit", self.sha.iter().cloned().collect()),
            ("file", self.file.iter().cloned().collect()),
            ("architecture", vec![self.architecture.into()]),
            ("task", vec![self.task.into()]),
            ("readout", self.readout.iter().cloned().collect()),
            ("dimensions", self.dimensions.iter().map(usize::to_string).collect()),
            ("labels", self.labels.first().map(|_| format!("{:.400}", self.labels.join(", "))).into_iter().collect()),
            ("encoder", stack(self.encoder).into_iter().collect()),
            ("decoder", stack(self.decoder).into_iter().collect()),
            ("vision", vision.collect()),
            ("vocabulary", vec![self.vocabulary.to_string()]),
            ("positions", vec![self.positions.map_or("no limit".into(), |positions| positions.to_string())]),
            ("input limit", self.readout.iter().map(|_| format!("{} tokens", self.max_input_tokens)).collect()),
            ("quantization", self.quantization.iter().map(|&method| method.into()).collect()),
            ("memory", memory.collect()),
            ("state", state.iter().map(|bytes| format!("{bytes} for each sequence and each snapshot")).collect()),
            ("fallbacks", self.fallbacks.clone()),
            ("unused", self.unused_tensors.clone()),
            ("warnings", self.warnings.clone()),
        ];
        let mut text = String::new();
        for (label, lines) in rows {
            // A tensor's name comes from the file, and could hold a terminal's control codes.
            for (index, line) in lines.iter().map(|line| line.replace(char::is_control, "\u{fffd}")).enumerate() {
                _ = writeln!(text, "{:14}{line}", if index == 0 { label } else { "" });
            }
        }
        text
    }
}
