//! How a mixture of experts (MoE) chooses a row's experts, and weights them.

/// A row goes to the `top_k` experts with the highest scores, and of equals to the first. Their scores are their weights.
#[derive(Clone, Debug)]
pub struct Routing<V> {
    pub top_k: usize,
    pub scoring: Scoring,
    /// It is added to the scores for the choice alone, and leaves the weights as they are (`e_score_correction_bias`).
    pub choice_bias: Option<V>,
    pub groups: Option<ExpertGroups>,
    /// If it is set, the weights are divided by their sum plus this epsilon (`norm_topk_prob`).
    pub normalize: Option<f32>,
    /// It multiplies each weight, once they are normalized (`routed_scaling_factor`).
    pub scale: f32,
    /// As `scale`, with a factor for each expert.
    pub expert_scales: Option<V>,
    /// Whether a weight multiplies its expert's input, as in Llama 4, and not its output.
    pub weights_inputs: bool,
}

/// How the router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// DeepSeek's group-limited routing: the experts form `count` equal groups, and only the best `kept` of those are chosen
/// from. A group is as good as the sum of its two highest biased scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
}

impl<V> Routing<V> {
    /// The softmax over the `top_k` highest logits.
    pub fn top(top_k: usize) -> Self {
        Self {
            top_k,
            scoring: Scoring::Softmax,
            choice_bias: None,
            groups: None,
            normalize: Some(0.0),
            scale: 1.0,
            expert_scales: None,
            weights_inputs: false,
        }
    }

    /// The same routing, with each of its vectors converted.
    pub fn try_map<W, E>(&self, mut convert: impl FnMut(&V) -> Result<W, E>) -> Result<Routing<W>, E> {
        let Self { top_k, scoring, groups, normalize, scale, weights_inputs, .. } = *self;
        let choice_bias = self.choice_bias.as_ref().map(&mut convert).transpose()?;
        let expert_scales = self.expert_scales.as_ref().map(&mut convert).transpose()?;
        Ok(Routing { top_k, scoring, choice_bias, groups, normalize, scale, expert_scales, weights_inputs })
    }

    /// Whether the logits order the experts as the scores do. They are then the better guide, since they never saturate.
    pub fn chooses_by_logits(&self) -> bool {
        self.choice_bias.is_none() && self.groups.is_none()
    }

    /// Whether there are `top_k` to choose among so many `experts`, and each group has at least two.
    pub fn fits(&self, experts: usize) -> bool {
        let open = match self.groups {
            None => experts,
            Some(ExpertGroups { count, kept })
                if experts.is_multiple_of(count) && (kept..=experts / 2).contains(&count) =>
            {
                experts / count.max(1) * kept
            }
            Some(_) => 0,
        };
        (1..=open).contains(&self.top_k)
    }
}
