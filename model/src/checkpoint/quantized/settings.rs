//! What a `quantization_config` says, and the refusal of all in it that is not implemented.

use std::collections::BTreeSet;
use std::path::Path;

use penstock_files::read_json_if_there;
use penstock_ops::Scheme;
use penstock_protocol::LoadError;
use serde_json::{Map, Value};

use super::rows::Shape;
use crate::config::Config;

/// The files that older tools write beside config.json instead: AutoGPTQ's, AutoAWQ's and ModelOpt's.
pub(crate) const QUANTIZATION_FILES: [&str; 3] = ["quantize_config.json", "quant_config.json", "hf_quant_config.json"];

const METHODS: &str = "Penstock reads awq, gptq, auto-round, bitsandbytes, compressed-tensors, fp8, fbgemm_fp8, \
                       modelopt and mxfp4, and GGUF files. Serve the model in one of those, or unquantized.";
const MODELOPT_ALGORITHMS: [&str; 12] = [
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "W8A16",
    "NVFP4",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "MXFP4",
    "W4A16_MXFP4",
    "W4A8_MXFP4_FP8",
    "MIXED_PRECISION",
];
const COMPRESSED_FORMATS: [&str; 9] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
];

const CHANNEL: [usize; 2] = [1, Scheme::WHOLE_ROW];

#[derive(Clone, Copy)]
pub(super) enum Layout {
    Gptq(ZeroPoints),
    Awq,
    Bitsandbytes,
    Scaled,
}

/// How GPTQ's zero points were saved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ZeroPoints {
    /// Version 1 takes one from each.
    LessOne,
    /// GPTQModel does that to whole words, so a zero point of zero borrows from its neighbour.
    LessOneByWord,
    /// Version 2.
    Plain,
}

/// Layers may differ, so it has all the widths and blocks that the config names. A weight's shapes tell which are its own.
pub(super) struct Settings {
    /// The section or the file, as errors name it.
    pub(super) origin: String,
    pub(super) method: &'static str,
    pub(super) layout: Layout,
    /// A config may quantize nothing but activations or the KV cache.
    pub(super) has_weights: bool,
    pub(super) bits: Vec<usize>,
    /// The rows and columns that share a scale.
    blocks: Vec<[usize; 2]>,
    /// Each of these three holds for all weights.
    pub(super) is_symmetric: bool,
    pub(super) is_asymmetric: bool,
    pub(super) has_act_order: bool,
}

impl Settings {
    /// Reads the `quantization_config` of a model or of its text model.
    pub(super) fn in_config(config: &Config) -> Result<Option<Self>, LoadError> {
        let text =
            || config.peek("text_config").filter(|it| it.is_object()).and_then(|_| config.section("text_config"));
        let section = config.section("quantization_config").or_else(|| text()?.section("quantization_config"));
        LoadError::both(section.map(|it| Self::checked(&it, "")).transpose(), config.finish()).map(|both| both.0)
    }

    /// Reads the places that older tools wrote to. They may be left over beside a model that is not quantized.
    pub(super) fn elsewhere(config: &Config, folder: &Path) -> Result<Option<Self>, LoadError> {
        for (file, method) in QUANTIZATION_FILES.into_iter().zip(["gptq", "awq", "modelopt"]) {
            if let Some(fields) = read_json_if_there::<Map<String, Value>>(&folder.join(file))? {
                return Self::checked(&Config::new(file, fields), method).map(Some);
            }
        }
        config.section("compression_config").map(|it| Self::checked(&it, "compressed-tensors")).transpose()
    }

    fn checked(config: &Config, usual: &str) -> Result<Self, LoadError> {
        // A config may repeat these for each of thousands of layers.
        fn distinct<T: Copy + Ord>(values: Vec<T>) -> Vec<T> {
            let mut seen = BTreeSet::new();
            values.into_iter().filter(|&value| seen.insert(value)).collect()
        }
        let settings = Self::of(config, usual);
        config.finish().map(|()| Self { bits: distinct(settings.bits), blocks: distinct(settings.blocks), ..settings })
    }

    /// `usual` is the method of the file that the settings are from.
    fn of(config: &Config, usual: &str) -> Self {
        let is_bitsandbytes = ["load_in_4bit", "load_in_8bit"].iter().any(|name| config.is_on(name));
        let usual = if config.has("producer") {
            "modelopt"
        } else if is_bitsandbytes {
            "bitsandbytes"
        } else {
            usual
        };
        let plain = |method, layout, blocks: &[[usize; 2]]| Self {
            origin: config.origin().into(),
            method,
            layout,
            has_weights: true,
            bits: vec![4, 8],
            blocks: blocks.into(),
            is_symmetric: true,
            is_asymmetric: false,
            has_act_order: false,
        };
        match &*config.text("quant_method", usual).to_lowercase() {
            "gptq" => plain("gptq", Layout::Gptq(gptq_version(config)), &[]).with_integers(config),
            "awq" => {
                for name in ["version", "format", "checkpoint_format"] {
                    require_among(
                        config,
                        name,
                        &["gemm", "exllama", "ipex", "awq"],
                        "Quantize it in AWQ's GEMM version.",
                    );
                }
                if config.text("backend", "") == "llm-awq" {
                    config.unsupported("backend", "Quantize it in AWQ's GEMM version.");
                }
                plain("awq", Layout::Awq, &[]).with_integers(config)
            }
            "auto-round" | "auto_round" | "intel/auto-round" => {
                let (method, layout) = auto_round_layout(config);
                plain(method, layout, &[]).with_integers(config)
            }
            "bitsandbytes" => plain("bitsandbytes", Layout::Bitsandbytes, &[]),
            "compressed-tensors" | "compressed_tensors" => {
                plain("compressed-tensors", Layout::Scaled, &[]).compressed(config)
            }
            "fp8" | "mxfp8" => {
                let block = block(config, "weight_block_size").unwrap_or([128, 128]);
                let is_default = config.peek("weight_block_size").is_none_or(Value::is_null);
                let blocks = [block, [1, 32]].into_iter().chain(is_default.then_some(CHANNEL));
                plain("fp8", Layout::Scaled, &Vec::from_iter(blocks))
            }
            "fbgemm_fp8" => plain("fbgemm_fp8", Layout::Scaled, &[CHANNEL]),
            "mxfp4" => plain("mxfp4", Layout::Scaled, &[[1, 32]]),
            "modelopt" | "modelopt_fp4" | "modelopt_fp8" | "modelopt_mixed" => {
                let sections = config.with_nested();
                let remedy = format!("Export it with one of these: {}.", MODELOPT_ALGORITHMS.join(", "));
                let weights = sections.iter().filter(|it| !it.origin().contains("kv_cache"));
                weights.clone().for_each(|it| require_among(it, "quant_algo", &MODELOPT_ALGORITHMS, &remedy));
                let blocks = sections.iter().filter_map(|it| group(it, "group_size"));
                let blocks = Vec::from_iter(blocks.chain([[1, 16], [1, 32], CHANNEL, [128, 128]]));
                let has_weights = weights.clone().any(|it| it.has("quant_algo"));
                Self { has_weights, ..plain("modelopt", Layout::Scaled, &blocks) }
            }
            _ => {
                match config.has("quant_method") {
                    true => config.unsupported("quant_method", METHODS),
                    false => config.fault(format!("{} has no `quant_method`", config.origin()), METHODS),
                }
                plain("", Layout::Scaled, &[])
            }
        }
    }

    /// Reads the fields of GPTQ and AWQ. GPTQModel's `dynamic` and AutoRound's `extra_config` override them by layer.
    fn with_integers(self, config: &Config) -> Self {
        let config = &config.with_aliases(&[("w_bit", "bits"), ("wbits", "bits"), ("q_group_size", "group_size")]);
        for name in ["rotation", "rotation_config", "hadamard_config", "adapter"].iter().filter(|it| config.is_on(it)) {
            config.unsupported(name, "Quantize the model without it.");
        }
        require_among(config, "data_type", &["int", "int_sym", "int_asym"], "Export it for compressed-tensors.");
        let overrides = ["dynamic", "extra_config"].iter().filter_map(|name| config.section(name));
        let layers = Vec::from_iter(overrides.flat_map(|it| it.with_nested()));
        let is_awq = matches!(self.layout, Layout::Awq);
        let mut bits = vec![config.or("bits", 4)];
        // A layer of 16 bits or more is left in floats.
        bits.extend(layers.iter().filter_map(|it| it.optional::<usize>("bits")).filter(|&bits| bits < 16));
        let is_read = |bits: &usize| matches!(bits, 4 | 8) || matches!(bits, 2 | 3) && !is_awq;
        for section in [config].into_iter().chain(&layers) {
            if section
                .optional("bits")
                .is_some_and(|bits| !is_read(&bits) && (bits < 16 || std::ptr::eq(section, config)))
            {
                section.unsupported("bits", "Quantize it to 4 or 8 bits.");
            }
        }
        let groups = layers.iter().filter_map(|it| group(it, "group_size"));
        let blocks = [group(config, "group_size").unwrap_or([1, 128])].into_iter().chain(groups).collect();
        let is_symmetric = if is_awq { !config.or("zero_point", true) } else { config.or("sym", true) };
        let is_kept = |name: &str| layers.iter().all(|it| it.or(name, true));
        Self {
            bits,
            blocks,
            is_symmetric: is_symmetric && is_kept("sym"),
            has_act_order: config.or("desc_act", false) && is_kept("desc_act") && !is_awq,
            ..self
        }
    }

    fn compressed(self, config: &Config) -> Self {
        let remedy = "Quantize the model without it.";
        config.is_on("transform_config").then(|| config.unsupported("transform_config", remedy));
        if let Some(sparsity) = config.section("sparsity_config") {
            require_among(&sparsity, "format", &["dense"], "Save it with `disable_sparse_compression=True`.");
        }
        let groups = config.section("config_groups").map_or_else(Vec::new, |groups| groups.sections());
        for section in [config].into_iter().chain(&groups) {
            require_among(
                section,
                "format",
                &COMPRESSED_FORMATS,
                "Quantize it to packed integers, FP8, NVFP4 or MXFP4.",
            );
        }
        let weights = Vec::from_iter(groups.iter().filter_map(|group| group.section("weights")));
        if config.peek("config_groups").and_then(Value::as_object).is_some_and(|all| all.len() > groups.len()) {
            config.unsupported("config_groups", "Save it again, so that each group spells out its scheme.");
        }
        weights
            .iter()
            .for_each(|it| require_among(it, "type", &["int", "float"], "Quantize it to integers or floats."));
        let all = |holds: &dyn Fn(&Config) -> bool| !weights.is_empty() && weights.iter().all(holds);
        let has_indices = |it: &Config| {
            it.peek("actorder").is_some_and(|order| *order == true || *order == "group" || *order == "dynamic")
        };
        let block_of =
            |it: &Config| block(it, "block_structure").or_else(|| group(it, "group_size")).unwrap_or(CHANNEL);
        Self {
            has_weights: !weights.is_empty(),
            bits: weights.iter().map(|it| it.count("num_bits", 8, 8)).collect(),
            blocks: weights.iter().map(block_of).collect(),
            is_symmetric: all(&|it| it.or("symmetric", true)),
            is_asymmetric: all(&|it| !it.or("symmetric", true)),
            has_act_order: all(&has_indices),
            ..self
        }
    }

    /// The blocks that a weight may have. If several give as many scales, one that divides its rows comes first.
    pub(super) fn blocks(&self, shape: Shape) -> impl Iterator<Item = [usize; 2]> + use<> {
        let mut blocks = self.blocks.clone();
        blocks.sort_by_key(|block| !shape.columns.is_multiple_of(block[1]));
        blocks.into_iter()
    }

    /// How the name of a weight's scales usually ends.
    pub(super) fn scale_role(&self) -> &'static str {
        match self.method {
            "fp8" if !self.blocks.contains(&CHANNEL) => "_scale_inv",
            "mxfp4" => "_scales",
            _ => "_scale",
        }
    }

    pub(super) fn outer_scale_role(&self) -> &'static str {
        if self.method == "modelopt" { "_scale_2" } else { "_global_scale" }
    }
}

/// Refuses a `quantization_config` that no weights could make up for, so that they need not be downloaded first.
pub(crate) fn check_quantization(config: &Config) -> Result<(), LoadError> {
    Settings::in_config(config).map(drop)
}

fn gptq_version(config: &Config) -> ZeroPoints {
    let remedy = "Save it in the format gptq or gptq_v2.";
    let names = ["checkpoint_format", "format"];
    names.iter().for_each(|name| require_among(config, name, &["gptq", "gptq_v2"], remedy));
    config.is_on("is_marlin_format").then(|| config.unsupported("is_marlin_format", remedy));
    let quantizer = config.peek("meta").map(|meta| meta["quantizer"].to_string()).unwrap_or_default();
    match names.iter().find_map(|name| config.optional::<String>(name)) {
        Some(format) if format.eq_ignore_ascii_case("gptq_v2") => ZeroPoints::Plain,
        _ if quantizer.contains("gptqmodel") => ZeroPoints::LessOneByWord,
        _ => ZeroPoints::LessOne,
    }
}

/// AutoRound's own format is GPTQ's second version, and it also writes the first and AWQ's under its own name.
fn auto_round_layout(config: &Config) -> (&'static str, Layout) {
    let name = if config.has("packing_format") { "packing_format" } else { "backend" };
    match config.text(name, "auto_round:auto_gptq") {
        format if format.contains("awq") => ("awq", Layout::Awq),
        format if format.contains("gptq") && !format.contains("gptqmodel") => {
            ("gptq", Layout::Gptq(ZeroPoints::LessOne))
        }
        format => {
            if !["auto_round", "gptqmodel", "exllamav2", "tritonv2", "triton"].iter().any(|it| format.ends_with(it)) {
                config.unsupported(name, "Export it in the format auto_round, auto_gptq, auto_awq or llm_compressor.");
            }
            ("gptq", Layout::Gptq(ZeroPoints::Plain))
        }
    }
}

/// Refuses a field that is there and is none of `values`, in any case.
fn require_among(config: &Config, name: &str, values: &[&str], remedy: &str) {
    if config.optional::<String>(name).is_some_and(|found| !values.iter().any(|it| it.eq_ignore_ascii_case(&found))) {
        config.unsupported(name, remedy);
    }
}

/// A group size of -1 gives each channel one scale.
fn group(config: &Config, name: &str) -> Option<[usize; 2]> {
    Some(usize::try_from(config.optional::<i64>(name)?).ok().filter(|&size| size > 0).map_or(CHANNEL, |size| [1, size]))
}

fn block(config: &Config, name: &str) -> Option<[usize; 2]> {
    let block: [usize; 2] = config.optional(name)?;
    block.contains(&0).then(|| config.invalid(name, "a block cannot be empty"));
    Some(block.map(|size| size.max(1)))
}
