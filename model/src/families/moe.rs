//! Builds a layer's mixture of experts (MoE) from its sizes, its routing and the names that it is saved under.

use penstock_ops::{ExpertGroups, Fusion, Routing, Scoring};

use super::common::{Dense, FeedForward, Linear};
use crate::config::Config;
use crate::spec::{self, Alias, MatrixSlot, Part, Role, VectorSlot, View};

/// The limit counts the experts of all layers together.
const MAX_EXPERTS: usize = 1 << 16;

/// What transformers 5 calls the two tensors that it stacks a layer's gated experts into.
pub(super) const STACKED: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

/// Its names are relative to the module that it is built for.
pub(super) struct Moe {
    pub(super) experts: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    /// The width of the routed experts' inputs and outputs, if that is not the hidden size.
    pub(super) latent_size: Option<usize>,
    pub(super) router: &'static str,
    pub(super) float32_router: bool,
    pub(super) routing: Routing<VectorSlot>,
    /// The tensor for [`Routing::choice_bias`].
    pub(super) choice_bias: Option<&'static str>,
    pub(super) saved: Saved,
    /// A piece of the saved names, and what transformers renames it to. Adapters and bare `state_dict`s have the latter.
    pub(super) renamed: Option<[&'static str; 2]>,
}

#[derive(Clone, Copy)]
pub(super) enum Saved {
    /// Each expert is a module with these projections: its gate if it has one, then up and down. The tensors that
    /// transformers stacks them into are found too.
    Apart(&'static [&'static str]),
    /// One tensor has all the gate and up projections, and another all the down projections.
    Stacked([&'static str; 2], Stacking),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stacking {
    /// `[experts, outputs, inputs]`, with the gate's outputs first.
    Plain,
    /// Plain, or transposed if the saved shape says so.
    ByShape,
    /// `[experts, inputs, outputs]`, with the gate's outputs first.
    Transposed,
    /// `[experts, inputs, outputs]`, with the gate's outputs at the even places.
    Interleaved,
}

impl Moe {
    /// Has Qwen's names, and weights the chosen experts by the softmax of their logits.
    pub(super) fn new(experts: usize, top_k: usize, hidden_size: usize, intermediate_size: usize) -> Self {
        Self {
            experts,
            hidden_size,
            intermediate_size,
            latent_size: None,
            router: "gate",
            float32_router: false,
            routing: Routing::top(top_k),
            choice_bias: None,
            saved: Saved::Apart(&["gate_proj", "up_proj", "down_proj"]),
            renamed: None,
        }
    }

    /// The number of experts in each of so many `layers`. Transformers lets `num_local_experts` override any `field`.
    pub(super) fn count(config: &Config, field: &str, default: usize, layers: usize) -> usize {
        let field = if config.has("num_local_experts") { "num_local_experts" } else { field };
        config.count(field, default, MAX_EXPERTS / layers.max(1))
    }

    /// The routed experts of DeepSeek-V3: sigmoid scores, which are biased and grouped for the choice.
    pub(super) fn deepseek(config: &Config, hidden_size: usize, layers: usize) -> Self {
        let experts = Self::count(config, "n_routed_experts", 256, layers);
        let (top_k, count) = (config.count("num_experts_per_tok", 8, experts), config.count("n_group", 8, experts));
        let kept = config.count("topk_group", 4, count);
        let routing = Routing {
            scoring: Scoring::Sigmoid,
            groups: (kept < count).then_some(ExpertGroups { count, kept }),
            normalize: config.or("norm_topk_prob", true).then_some(1e-20),
            scale: config.or("routed_scaling_factor", 2.5),
            ..Routing::top(top_k)
        };
        if !routing.fits(experts) {
            let reason = format!(
                "it must cut the {experts} experts into equal groups of two or more, and the {kept} groups of `topk_group` \
                 must have the {top_k} experts of `num_experts_per_tok`"
            );
            config.invalid("n_group", &reason);
        }
        let plain = Self::new(experts, top_k, hidden_size, config.size("moe_intermediate_size", 2048));
        Self { routing, float32_router: true, choice_bias: Some("gate.e_score_correction_bias"), ..plain }
    }

    /// The router and the routed experts of the module called `module`.
    pub(super) fn build(&self, module: &str) -> spec::Moe<MatrixSlot, VectorSlot> {
        let part = |name: &str, shape: &[usize]| {
            let name = format!("{module}.{name}");
            let alias = Alias { name: self.rename(&name), shape: shape.into(), start: 0 };
            Part { alias: (alias.name != name).then_some(alias), ..Part::new(name, shape) }
        };
        let router = part(&format!("{}.weight", self.router), &[self.experts, self.hidden_size]);
        let choice_bias = self.choice_bias.map(|name| VectorSlot(vec![part(name, &[self.experts])]));
        let expert = |index| match self.saved {
            Saved::Apart(projections) => self.apart(module, projections, index),
            Saved::Stacked(names, stacking) => self.stacked(module, names, stacking, index),
        };
        spec::Moe {
            router: Linear { weights: slot(vec![router]), bias: None },
            float32_router: self.float32_router,
            routing: Routing { choice_bias, ..self.routing.clone() },
            experts: (0..self.experts).map(expert).collect(),
            biases: [None, None],
            shared: None,
            gates_shared: false,
            latent: None,
            norms: None,
        }
    }

    fn rename(&self, name: &str) -> String {
        self.renamed.map_or_else(|| name.into(), |[saved, renamed]| name.replace(saved, renamed))
    }

    /// The inputs of an expert, and its intermediate size.
    fn sizes(&self) -> (usize, usize) {
        (self.latent_size.unwrap_or(self.hidden_size), self.intermediate_size)
    }

    fn apart(&self, module: &str, projections: &[&str], expert: usize) -> [MatrixSlot; 2] {
        let (width, inner) = self.sizes();
        // The projections lie side by side in the stacked tensor.
        let matrix = |projections: &[&str], stacked: &str, [outputs, inputs]: [usize; 2]| {
            let (name, count) = (self.rename(&format!("{module}.{stacked}")), projections.len());
            let part = |(index, projection): (usize, &&str)| {
                let start = (expert * count + index) * outputs * inputs;
                let alias = Alias { name: name.clone(), shape: vec![self.experts, count * outputs, inputs], start };
                let own = Part::new(format!("{module}.experts.{expert}.{projection}.weight"), [outputs, inputs]);
                Part { alias: Some(alias), ..own }
            };
            slot(projections.iter().enumerate().map(part).collect())
        };
        let (up, down) = projections.split_at(projections.len() - 1);
        let stacked_up = if up.len() == 2 { STACKED[0] } else { "experts.up_proj" };
        [matrix(up, stacked_up, [inner, width]), matrix(down, STACKED[1], [width, inner])]
    }

    fn stacked(&self, module: &str, names: [&str; 2], stacking: Stacking, expert: usize) -> [MatrixSlot; 2] {
        let (width, inner) = self.sizes();
        let is_transposed = matches!(stacking, Stacking::Transposed | Stacking::Interleaved);
        let part = |which: usize, [outputs, inputs]: [usize; 2], views: Vec<View>| {
            let (plain, transposed) = ([self.experts, outputs, inputs], [self.experts, inputs, outputs]);
            let whole = Part::new(format!("{module}.{}", names[which]), if is_transposed { transposed } else { plain });
            let alias = Alias { name: format!("{module}.{}", STACKED[which]), shape: whole.shape.clone(), start: 0 };
            let (alias, may_be_transposed) = ((names != STACKED).then_some(alias), stacking == Stacking::ByShape);
            Part { expert: Some(expert), may_be_transposed, views, alias, ..whole }
        };
        let up = [0, 1].map(|half| {
            let own = View::Range(half * inner..(half + 1) * inner);
            let views = match stacking {
                Stacking::Plain | Stacking::ByShape => vec![own],
                Stacking::Transposed => vec![View::Transposed, own],
                Stacking::Interleaved => vec![View::AlternateColumns(half), View::Transposed],
            };
            part(0, [2 * inner, width], views)
        });
        let down = part(1, [width, inner], Vec::from_iter(is_transposed.then_some(View::Transposed)));
        [slot(up.into()), slot(vec![down])]
    }
}

/// Of two parts, the first is a gate.
fn slot(parts: Vec<Part>) -> MatrixSlot {
    let fusion = if parts.len() == 2 { Fusion::Gated } else { Fusion::Stacked };
    MatrixSlot { parts, fusion, role: Role::default() }
}

/// A gated MLP with Llama's names and no biases.
pub(super) fn gated_mlp(module: &str, hidden_size: usize, intermediate_size: usize) -> Dense {
    let up = |name: &str| Linear::new(&format!("{module}.{name}"), intermediate_size, hidden_size, false);
    let down = Linear::new(&format!("{module}.down_proj"), hidden_size, intermediate_size, false);
    Dense::new(up("gate_proj").gating(up("up_proj")), down)
}

/// Builds the MoE of Qwen2-MoE for a layer's index. A sigmoid gates its shared expert.
pub(super) fn qwen_moe(
    config: &Config,
    hidden_size: usize,
    layers: usize,
    normalize: bool,
) -> impl Fn(usize) -> FeedForward + use<> {
    let experts = Moe::count(config, "num_experts", 60, layers);
    let top_k = config.count("num_experts_per_tok", 4, experts);
    let mut routed = Moe::new(experts, top_k, hidden_size, config.size("moe_intermediate_size", 1408));
    routed.routing.normalize = normalize.then_some(0.0);
    let shared_size = shared_size(config, "shared_expert_intermediate_size", 5632);
    move |layer| {
        let module = format!("model.layers.{layer}.mlp");
        let mut moe = routed.build(&module);
        if let Some(size) = shared_size {
            moe.router =
                moe.router.fused_with(Linear::new(&format!("{module}.shared_expert_gate"), 1, hidden_size, false));
            (moe.shared, moe.gates_shared) =
                (Some(gated_mlp(&format!("{module}.shared_expert"), hidden_size, size)), true);
        }
        moe.into()
    }
}

/// Builds the MoE of DeepSeek-V3 for a layer's index. Its shared experts are saved as one wider MLP.
pub(super) fn deepseek_moe(
    config: &Config,
    hidden_size: usize,
    layers: usize,
) -> impl Fn(usize) -> FeedForward + use<> {
    let routed = Moe::deepseek(config, hidden_size, layers);
    let shared_size = shared_size(config, "n_shared_experts", 1).map(|count| count * routed.intermediate_size);
    move |layer| {
        let module = format!("model.layers.{layer}.mlp");
        let shared = shared_size.map(|size| gated_mlp(&format!("{module}.shared_experts"), hidden_size, size));
        spec::Moe { shared, ..routed.build(&module) }.into()
    }
}

/// Zero leaves the shared expert out.
pub(super) fn shared_size(config: &Config, field: &str, default: usize) -> Option<usize> {
    (config.or(field, default) > 0).then(|| config.size(field, default))
}
