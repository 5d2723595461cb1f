//! The tensors that a model takes and gives. The protocol fixes no names, so generation has those of Triton's back
//! ends.

use serde::Serialize;
use utoipa::ToSchema;

use super::tensor::Datatype::{self, Bool, Bytes, Fp32, Int32, Uint32, Uint64};
use crate::service::Task;

pub(super) const TEXT: &str = "text_input";
pub(super) const PAIR: &str = "text_pair";

/// The name in vLLM's back end comes first, then the one in TensorRT-LLM's.
const SETTINGS: &[(&str, Datatype)] = &[
    ("stream", Bool),
    ("sampling_parameters", Bytes),
    ("exclude_input_in_output", Bool),
    ("return_finish_reason", Bool),
    ("return_num_input_tokens", Bool),
    ("return_num_output_tokens", Bool),
    ("max_tokens", Int32),
    ("stop_words", Bytes),
    ("temperature", Fp32),
    ("top_k", Int32),
    ("top_p", Fp32),
    ("repetition_penalty", Fp32),
    ("presence_penalty", Fp32),
    ("frequency_penalty", Fp32),
    ("length_penalty", Fp32),
    ("beam_width", Int32),
    ("min_length", Int32),
    ("min_tokens", Int32),
    ("end_id", Int32),
    ("pad_id", Int32),
    ("random_seed", Uint64),
    ("seed", Uint64),
];

/// They are given only on request.
pub(super) const EXTRAS: [(&str, Datatype); 3] =
    [("finish_reason", Bytes), ("num_input_tokens", Uint32), ("num_output_tokens", Uint32)];

#[derive(Serialize, ToSchema)]
#[schema(as = TensorMetadata)]
pub(super) struct TensorSpec {
    pub(super) name: &'static str,
    pub(super) datatype: Datatype,
    /// −1 is any number.
    pub(super) shape: Vec<i64>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Signature {
    /// Only `text_input` is required.
    pub(super) inputs: Vec<TensorSpec>,
    pub(super) outputs: Vec<TensorSpec>,
}

impl Signature {
    pub(super) fn of(task: &Task) -> Self {
        let list = |&(name, datatype): &(&'static str, Datatype)| TensorSpec { name, datatype, shape: vec![-1] };
        let table = |name, width: usize| TensorSpec { name, datatype: Fp32, shape: vec![-1, width as i64] };
        let (more, outputs): (&[_], _) = match task {
            Task::Generate => (SETTINGS, [("text_output", Bytes)].iter().chain(&EXTRAS).map(list).collect()),
            Task::Classify(classifier) => (
                &[(PAIR, Bytes)],
                vec![list(&("label", Bytes)), list(&("score", Fp32)), table("scores", classifier.labels.len())],
            ),
            Task::Embed(embedder) => (&[], vec![table("embedding", embedder.dimensions)]),
            // These routes take no audio.
            Task::Transcribe(_) => return Self { inputs: Vec::new(), outputs: Vec::new() },
        };
        Self { inputs: [(TEXT, Bytes)].iter().chain(more).map(list).collect(), outputs }
    }
}

pub(super) fn names(ports: &[TensorSpec]) -> String {
    ports.iter().map(|port| port.name).collect::<Vec<_>>().join(", ")
}
