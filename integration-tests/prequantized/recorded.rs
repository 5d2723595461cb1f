//! What each format's own package wrote for `record_quantized.py`.

use std::collections::BTreeMap;

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use super::open;
use super::writer::{Raw, save};
use crate::support::{Tiny, recording_path};

const MODULE: &str = "model.layers.0.mlp.down_proj";

/// A Llama in floats, apart from the tensors of the one module, which has 32 outputs and 192 inputs.
fn llama_around(module: impl Iterator<Item = (String, Raw)>, config: Value) -> Tiny {
    let tiny = Tiny::new("llama");
    tiny.set("config.json", json!({"hidden_size": 32, "intermediate_size": 192, "quantization_config": config}));
    let floats = tiny.tensors.iter().filter(|(name, _)| !name.starts_with(MODULE)).map(|(name, (shape, _))| {
        // The heads are as wide as the hidden size was.
        let heads = ["q_proj", "o_proj"].iter().position(|projection| name.contains(projection));
        let resized = |(dimension, &size): (usize, &usize)| match size {
            36 if heads != Some(dimension) => 32,
            45 => 192,
            _ => size,
        };
        let shape = Vec::from_iter(shape.iter().enumerate().map(resized));
        (name.clone(), (Dtype::F32, shape.clone(), vec![0; 4 * shape.iter().product::<usize>()]))
    });
    save(&tiny, "model.safetensors", &BTreeMap::from_iter(floats.chain(module)));
    tiny
}

#[test]
fn each_reader_gives_the_weights_that_the_formats_own_package_gives() {
    let bytes = std::fs::read(recording_path("quantized.safetensors")).unwrap();
    let (file, header) = (SafeTensors::deserialize(&bytes).unwrap(), SafeTensors::read_metadata(&bytes).unwrap().1);
    let floats = |name: &str| bytemuck::pod_collect_to_vec::<u8, f32>(file.tensor(name).unwrap().data());
    let cases = header.metadata().as_ref().unwrap();
    assert!(cases.len() > 20);
    for (case, config) in cases {
        let own = file.iter().filter_map(|(name, it)| {
            let role = name.strip_prefix(&format!("{case}/")).filter(|role| *role != "sums")?;
            Some((format!("{MODULE}.{role}"), (it.dtype(), it.shape().into(), it.data().into())))
        });
        let tiny = llama_around(own, serde_json::from_str(config).unwrap());
        let (model, ramp) = (open(tiny.folder()), floats("ramp"));
        assert_eq!(model.unused_tensors(), [""; 0], "{case}");
        let slot = model.spec.network.slots().matrices.into_iter().find(|it| it.parts[0].name.starts_with(MODULE));
        let weight = model.read_floats(&slot.unwrap()).unwrap().concat();
        // compressed-tensors rounds NVFP4's weights to bfloat16.
        let tolerance = if case == "nvfp4" { 0.2 } else { 1e-4 };
        for (row, expected) in weight.chunks(ramp.len()).zip(floats(&format!("{case}/sums"))) {
            let sum: f32 = row.iter().zip(&ramp).map(|(weight, input)| weight * input).sum();
            assert!((sum - expected).abs() < tolerance, "{case} gives {sum} for {expected}");
        }
    }
}
