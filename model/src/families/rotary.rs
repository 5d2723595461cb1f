//! RoPE and its scaling methods, under the older and the newer spellings of their config fields.

use std::f64::consts::TAU;

use penstock_ops::RopeStyle;

use crate::config::Config;
use crate::spec::{LengthScaling, LengthScalingKind, Rotary, inv_freq};

pub(super) struct RopeConfig<'a> {
    pub(super) config: &'a Config,
    /// The config's `rope_scaling` or `rope_parameters`.
    pub(super) section: Option<Config>,
    /// The base that is taken if the section has no `rope_theta`.
    pub(super) base: f64,
    /// How many of a head's values are rotated.
    pub(super) rotary_dim: usize,
    pub(super) positions: usize,
}

impl<'a> RopeConfig<'a> {
    pub(super) fn new(config: &'a Config, rotary_dim: usize, positions: usize) -> Self {
        let base = config.positive("rope_theta").unwrap_or(1e4);
        Self { config, section: Self::section(config), base, rotary_dim, positions }
    }

    pub(super) fn section(config: &Config) -> Option<Config> {
        config.section("rope_scaling").or_else(|| config.section("rope_parameters"))
    }

    /// Applies `partial_rotary_factor`, which outside the section is in the config's `field`.
    pub(super) fn partial(mut self, field: &str, default: f64) -> Self {
        let share = self.section.as_ref().and_then(|section| section.positive("partial_rotary_factor"));
        let share = share.or_else(|| self.config.positive(field)).unwrap_or(default);
        self.rotary_dim = (self.rotary_dim as f64 * share.min(1.0)) as usize;
        self
    }

    /// Returns the RoPE, and the number of positions that it serves.
    pub(super) fn read(&self) -> (Rotary, usize) {
        if self.rotary_dim == 0 || !self.rotary_dim.is_multiple_of(2) {
            let cause =
                format!("config.json has a rotary embedding that rotates {} values of each head", self.rotary_dim);
            self.config.fault(cause, "RoPE rotates them in pairs: check the head size and `partial_rotary_factor`.");
        }
        let base = self.section.as_ref().and_then(|section| section.positive("rope_theta")).unwrap_or(self.base);
        let plain = inv_freq(base as f32, self.rotary_dim / 2);
        let mut rotary =
            Rotary { inv_freq: plain, attention_factor: 1.0, style: RopeStyle::Neox, length_scaling: None };
        let Some(section) = &self.section else { return (rotary, self.positions) };

        // A GGUF file has these in place of Llama 3's scaling and of proportional RoPE.
        if let Some(multipliers) = section.optional::<Vec<f32>>("frequency_multipliers") {
            if multipliers.len() != rotary.inv_freq.len() {
                section.invalid("frequency_multipliers", &format!("it must list {} numbers", rotary.inv_freq.len()));
            }
            rotary.inv_freq.iter_mut().zip(multipliers).for_each(|(frequency, multiplier)| *frequency *= multiplier);
        }
        const ORIGINAL: &str = "original_max_position_embeddings";
        let original_length =
            if self.config.has(ORIGINAL) { self.config } else { section }.length(ORIGINAL, self.positions);
        let scaling = Scaling { section, base, original_length: original_length as f64, positions: self.positions };
        let field = if section.has("rope_type") { "rope_type" } else { "type" };
        let is_phi3 = self.config.text("model_type", "") == "phi3";
        let max_positions = match section.text(field, "default").as_str() {
            // M-RoPE turns each section of a head by another coordinate, and for text all of them are the position.
            "default" | "mrope" => 0.0,
            "linear" => scaling.linear(&mut rotary),
            "dynamic" => scaling.dynamic(&mut rotary),
            "proportional" => scaling.proportional(&mut rotary),
            "llama3" => scaling.llama3(&mut rotary),
            "longrope" => scaling.longrope(&mut rotary, is_phi3),
            // Phi-3's first configs called LongRoPE by these names.
            "su" | "yarn" if is_phi3 => scaling.longrope(&mut rotary, true),
            "yarn" => scaling.yarn(&mut rotary),
            _ => {
                section.unsupported(
                    field,
                    "It implements default, linear, dynamic, llama3, yarn, longrope and proportional.",
                );
                0.0
            }
        };
        (rotary, self.positions.max(max_positions as usize))
    }
}

/// Each method scales a plain RoPE, and returns the context length that this allows, or zero if it cannot tell.
struct Scaling<'a> {
    section: &'a Config,
    base: f64,
    /// The context length before the scaling.
    original_length: f64,
    positions: usize,
}

impl Scaling<'_> {
    fn required(&self, field: &str) -> f64 {
        self.section.require(field);
        self.section.positive(field).unwrap_or(1.0)
    }

    fn implied_factor(&self) -> f64 {
        self.section.positive("factor").unwrap_or(self.positions as f64 / self.original_length)
    }

    /// Divides each frequency by `factor`, blended in by the share from 0 to 1 that `ramp` gives for its index and
    /// value.
    fn interpolate(rotary: &mut Rotary, factor: f64, ramp: impl Fn(f64, f64) -> f64) {
        for (pair, frequency) in rotary.inv_freq.iter_mut().enumerate() {
            let ramp = ramp(pair as f64, f64::from(*frequency)).clamp(0.0, 1.0) as f32;
            *frequency = *frequency / factor as f32 * ramp + *frequency * (1.0 - ramp);
        }
    }

    fn linear(&self, rotary: &mut Rotary) -> f64 {
        let factor = self.required("factor");
        Self::interpolate(rotary, factor, |_, _| 1.0);
        self.positions as f64 * factor
    }

    /// Only the fastest pairs turn, each at the frequency that it has when all do.
    fn proportional(&self, rotary: &mut Rotary) -> f64 {
        let share = self.section.or("partial_rotary_factor", 1.0);
        let turning = (share * rotary.rotary_dim() as f64 / 2.0) as usize;
        rotary.inv_freq.iter_mut().skip(turning).for_each(|frequency| *frequency = 0.0);
        Self::interpolate(rotary, self.section.positive("factor").unwrap_or(1.0), |_, _| 1.0);
        0.0
    }

    fn dynamic(&self, rotary: &mut Rotary) -> f64 {
        let factor = self.required("factor");
        let kind = LengthScalingKind::Dynamic { base: self.base as f32, factor: factor as f32 };
        rotary.length_scaling = Some(LengthScaling { past: self.positions, kind });
        self.positions as f64 * factor
    }

    fn llama3(&self, rotary: &mut Rotary) -> f64 {
        let (few, many) = (self.required("low_freq_factor"), self.required("high_freq_factor"));
        Self::interpolate(rotary, self.required("factor"), |_, frequency| {
            (many - self.original_length * frequency / TAU) / (many - few)
        });
        0.0
    }

    fn yarn(&self, rotary: &mut Rotary) -> f64 {
        let (section, factor, rotary_dim) = (self.section, self.implied_factor(), rotary.rotary_dim() as f64);
        let nonzero = |field: &str| section.optional::<f64>(field).filter(|&value| value != 0.0);
        let factor_for = |scale: f64| 0.1 * scale * factor.max(1.0).ln() + 1.0;
        let scales = nonzero("mscale").zip(nonzero("mscale_all_dim"));
        let attention_factor = scales.map_or(factor_for(1.0), |(some, all)| factor_for(some) / factor_for(all));
        rotary.attention_factor = section.or("attention_factor", attention_factor) as f32;

        let pair_with = |turns: f64| rotary_dim * (self.original_length / (turns * TAU)).ln() / (2.0 * self.base.ln());
        let (fast, slow) =
            (pair_with(nonzero("beta_fast").unwrap_or(32.0)), pair_with(nonzero("beta_slow").unwrap_or(1.0)));
        let (fast, slow) = if section.or("truncate", true) { (fast.floor(), slow.ceil()) } else { (fast, slow) };
        let (first, last) = (fast.max(0.0), slow.min(rotary_dim - 1.0));
        Self::interpolate(rotary, factor, |pair, _| (pair - first) / if last == first { 0.001 } else { last - first });
        self.original_length * factor
    }

    fn longrope(&self, rotary: &mut Rotary, restarts: bool) -> f64 {
        let attention_factor = (1.0 + self.implied_factor().max(1.0).ln() / self.original_length.ln()).sqrt();
        rotary.attention_factor = self.section.or("attention_factor", attention_factor) as f32;
        let [short, long] = ["short_factor", "long_factor"].map(|field| {
            let factors: Vec<f32> = self.section.or(field, Vec::new());
            if factors.len() != rotary.inv_freq.len() {
                self.section.invalid(field, &format!("it must list {} numbers", rotary.inv_freq.len()));
            }
            rotary.inv_freq.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect()
        });
        rotary.inv_freq = short;
        rotary.length_scaling = Some(LengthScaling {
            past: self.original_length as usize,
            kind: LengthScalingKind::Long { inv_freq: long, restarts },
        });
        0.0
    }
}
