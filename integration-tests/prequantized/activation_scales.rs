//! AWQ's scales for an MLP's activation divide the down projection's inputs, and leave its weights as they are.

use penstock_kernels::WeightPart;
use penstock_model::spec::Role;
use safetensors::Dtype;

use super::open;
use super::writer::{AWQ, Quantized};
use crate::quantized::{first_logprobs, mean_distance};

/// Each model, its layers, and the names of an MLP's activation and down projection.
const CASES: [[&str; 4]; 3] = [
    ["starcoder2", "model.layers", "act", "c_proj"],
    ["bloom", "transformer.h", "gelu_impl", "dense_4h_to_h"],
    ["gpt-neox", "gpt_neox.layers", "act", "dense_4h_to_h"],
];

/// The twin has the scales in its weights.
fn with_scales([name, layers, activation, down]: [&str; 4]) -> Quantized {
    let mut quantized = Quantized::new(name, AWQ);
    for layer in 0..2 {
        let mlp = format!("{layers}.{layer}.mlp");
        let (shape, values) = quantized.twin.tensors.get_mut(&format!("{mlp}.{down}.weight")).unwrap();
        let scales = Vec::from_iter((0..shape[1]).map(|input| 0.5 + ((input + layer) % 7) as f32 / 3.0));
        values.iter_mut().zip(scales.iter().cycle()).for_each(|(value, scale)| *value /= scale);
        let raw = (Dtype::F32, vec![scales.len()], bytemuck::cast_slice(&scales).into());
        quantized.tensors.insert(format!("{mlp}.{activation}.scales"), raw);
    }
    quantized.save();
    quantized.twin.save("model.safetensors", &quantized.twin.tensors);
    quantized
}

#[test]
fn the_logprobs_are_those_of_divided_weights_and_the_codes_stay() {
    for case in CASES {
        let Quantized { tiny, twin, .. } = with_scales(case);
        let exact = first_logprobs(&twin, "").concat();
        for (flags, most) in [("--dtype float32", 1e-4), ("--dtype float32 --num-shard 2", 1e-4), ("", 0.15)] {
            let error = mean_distance(&first_logprobs(&tiny, flags).concat(), &exact);
            assert!(error < most, "{case:?} with {flags:?} is off by {error}");
        }
        let model = open(tiny.folder());
        let slots = model.spec.network.slots();
        let down = slots.matrices.iter().find(|slot| slot.role == Role::DownProjection).unwrap();
        assert!(!matches!(model.read_matrix(down).unwrap()[0], WeightPart::Floats(_)));
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn cuda_divides_as_the_cpu_does() {
    let small = "--dtype float32 --max-concurrent-requests 2 --max-beams 1 --max-batch-prefill-tokens 16 \
                 --max-input-tokens 16 --max-batch-total-tokens 64";
    let Quantized { tiny, .. } = with_scales(CASES[2]);
    let launch = || tiny.launch().flags(small);
    let on_gpu = launch().on_standins("plain").env("STANDIN_MEMORY", (64 << 20).to_string());
    let [cpu, gpu] = [launch(), on_gpu].map(|launch| super::adapters::logprobs(launch, "t5 t30 t17 t8"));
    assert!(mean_distance(&gpu, &cpu) < 2e-3, "{gpu:?} is not near {cpu:?}");
}
