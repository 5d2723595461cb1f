//! The kinds of rotary position embedding, under the older and the newer spellings of their config fields.

use std::f64::consts::TAU;

use penstock_ops::RopeStyle;

use crate::config::Config;
use crate::spec::{LengthScaling, LengthScalingKind, Rotary, frequencies};

pub(super) struct RotaryFields<'a> {
    pub(super) config: &'a Config,
    /// The rotary's own section of the config.
    pub(super) section: Option<Config>,
    /// What counts if the section has no `rope_theta`.
    pub(super) base: f64,
    /// The values of a head that turn.
    pub(super) width: usize,
    pub(super) positions: usize,
}

impl<'a> RotaryFields<'a> {
    pub(super) fn new(config: &'a Config, width: usize, positions: usize) -> Self {
        let section = config.section("rope_scaling").or_else(|| config.section("rope_parameters"));
        Self { config, section, base: config.positive("rope_theta").unwrap_or(1e4), width, positions }
    }

    /// For a family that turns only a share of each head, which outside the section is in the field `field`.
    pub(super) fn partial(mut self, field: &str, default: f64) -> Self {
        let share = self.section.as_ref().and_then(|section| section.positive("partial_rotary_factor"));
        let share = share.or_else(|| self.config.positive(field)).unwrap_or(default);
        self.width = (self.width as f64 * share.min(1.0)) as usize;
        self
    }

    /// The rotary, and the positions that it serves.
    pub(super) fn read(&self) -> (Rotary, usize) {
        if self.width == 0 || !self.width.is_multiple_of(2) {
            let cause = format!("config.json has a rotary embedding turn {} values of each head", self.width);
            self.config.fault(cause, "They turn in pairs: check the head size and the share of it that turns.");
        }
        let base = self.section.as_ref().and_then(|section| section.positive("rope_theta")).unwrap_or(self.base);
        let plain = frequencies(base as f32, self.width / 2);
        let mut rotary = Rotary { frequencies: plain, gain: 1.0, pairing: RopeStyle::Neox, stretch: None };
        let Some(section) = &self.section else { return (rotary, self.positions) };

        const ORIGINAL: &str = "original_max_position_embeddings";
        let trained = if self.config.has(ORIGINAL) { self.config } else { section }.length(ORIGINAL, self.positions);
        let scaling = Scaling { section, base, trained: trained as f64, positions: self.positions };
        let field = if section.has("rope_type") { "rope_type" } else { "type" };
        let is_phi3 = self.config.text("model_type", "") == "phi3";
        let reach = match section.text(field, "default").as_str() {
            "default" => 0.0,
            "linear" => scaling.linear(&mut rotary),
            "dynamic" => scaling.dynamic(&mut rotary),
            "llama3" => scaling.llama3(&mut rotary),
            "longrope" => scaling.longrope(&mut rotary, is_phi3),
            // Phi-3's first configs called LongRoPE by these names.
            "su" | "yarn" if is_phi3 => scaling.longrope(&mut rotary, true),
            "yarn" => scaling.yarn(&mut rotary),
            _ => {
                section.unsupported(field, "It implements default, linear, dynamic, llama3, yarn and longrope.");
                0.0
            }
        };
        (rotary, self.positions.max(reach as usize))
    }
}

/// Each method scales a plain rotary, and returns how many positions that makes room for, if it can tell.
struct Scaling<'a> {
    section: &'a Config,
    base: f64,
    /// The length before the scaling.
    trained: f64,
    positions: usize,
}

impl Scaling<'_> {
    fn required(&self, field: &str) -> f64 {
        self.section.require(field);
        self.section.positive(field).unwrap_or(1.0)
    }

    fn implied_factor(&self) -> f64 {
        self.section.positive("factor").unwrap_or(self.positions as f64 / self.trained)
    }

    /// Slows each pair by `factor`, to the degree from 0 to 1 that `degree` gives for its index and frequency.
    fn slow(rotary: &mut Rotary, factor: f64, degree: impl Fn(f64, f64) -> f64) {
        for (pair, frequency) in rotary.frequencies.iter_mut().enumerate() {
            let degree = degree(pair as f64, f64::from(*frequency)).clamp(0.0, 1.0) as f32;
            *frequency = *frequency / factor as f32 * degree + *frequency * (1.0 - degree);
        }
    }

    fn linear(&self, rotary: &mut Rotary) -> f64 {
        let factor = self.required("factor");
        Self::slow(rotary, factor, |_, _| 1.0);
        self.positions as f64 * factor
    }

    fn dynamic(&self, rotary: &mut Rotary) -> f64 {
        let factor = self.required("factor");
        let kind = LengthScalingKind::Dynamic { base: self.base as f32, factor: factor as f32 };
        rotary.stretch = Some(LengthScaling { past: self.positions, kind });
        self.positions as f64 * factor
    }

    fn llama3(&self, rotary: &mut Rotary) -> f64 {
        let (few, many) = (self.required("low_freq_factor"), self.required("high_freq_factor"));
        Self::slow(rotary, self.required("factor"), |_, frequency| {
            (many - self.trained * frequency / TAU) / (many - few)
        });
        0.0
    }

    fn yarn(&self, rotary: &mut Rotary) -> f64 {
        let (section, factor, width) = (self.section, self.implied_factor(), rotary.width() as f64);
        let nonzero = |field: &str| section.optional::<f64>(field).filter(|&value| value != 0.0);
        let gain_for = |scale: f64| 0.1 * scale * factor.max(1.0).ln() + 1.0;
        let scales = nonzero("mscale").zip(nonzero("mscale_all_dim"));
        let gain = scales.map_or(gain_for(1.0), |(some, all)| gain_for(some) / gain_for(all));
        rotary.gain = section.or("attention_factor", gain) as f32;

        let pair_with = |turns: f64| width * (self.trained / (turns * TAU)).ln() / (2.0 * self.base.ln());
        let (fast, slow) =
            (pair_with(nonzero("beta_fast").unwrap_or(32.0)), pair_with(nonzero("beta_slow").unwrap_or(1.0)));
        let (fast, slow) = if section.or("truncate", true) { (fast.floor(), slow.ceil()) } else { (fast, slow) };
        let (first, last) = (fast.max(0.0), slow.min(width - 1.0));
        Self::slow(rotary, factor, |pair, _| (pair - first) / if last == first { 0.001 } else { last - first });
        self.trained * factor
    }

    fn longrope(&self, rotary: &mut Rotary, restarts: bool) -> f64 {
        let gain = (1.0 + self.implied_factor().max(1.0).ln() / self.trained.ln()).sqrt();
        rotary.gain = self.section.or("attention_factor", gain) as f32;
        let [short, long] = ["short_factor", "long_factor"].map(|field| {
            let factors: Vec<f32> = self.section.or(field, Vec::new());
            if factors.len() != rotary.frequencies.len() {
                self.section.invalid(field, &format!("it must list {} numbers", rotary.frequencies.len()));
            }
            rotary.frequencies.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect()
        });
        rotary.frequencies = short;
        rotary.stretch = Some(LengthScaling {
            past: self.trained as usize,
            kind: LengthScalingKind::Long { frequencies: long, restarts },
        });
        0.0
    }
}
