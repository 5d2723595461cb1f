//! Vision towers: the same answers as transformers with its own processors, however a prompt with images is scheduled.

mod cuda;
mod loading;
mod mmproj;
mod scheduling;

use std::io::Cursor;

use base64::Engine as _;
use image::{ImageFormat, Rgb, RgbImage};
use serde_json::{Value, json};

use crate::cuda::assert_near;
use crate::parity::check;
use crate::support::{Launch, Server, Tiny, list, recorded, with};

const FLOAT32: f64 = 2e-3;

/// The same as `pixels` in `record_vision.py`, as a data URL.
pub fn pixels(seed: u32, width: u32, height: u32) -> String {
    let value = |x: u32, y: u32, channel: u32| {
        let waves = (x * (seed + 2 * channel + 1) + y * (5 - channel) + x * y / (4 + seed) + 37 * seed) % 128;
        (3 * waves.abs_diff(64) + 20 * channel) as u8
    };
    let (image, mut file) =
        (RgbImage::from_fn(width, height, |x, y| Rgb([0, 1, 2].map(|it| value(x, y, it)))), Vec::new());
    image.write_to(&mut Cursor::new(&mut file), ImageFormat::Png).unwrap();
    format!("data:image/png;base64,{}", base64::engine::general_purpose::STANDARD.encode(file))
}

/// The text with a Markdown image in place of each `[SEED WIDTHxHEIGHT]`.
fn illustrated(text: &str) -> String {
    let mut pieces = text.split('[');
    let start = pieces.next().unwrap().to_owned();
    pieces.fold(start, |written, piece| {
        let (image, rest) = piece.split_once(']').unwrap();
        let numbers = Vec::from_iter(image.split([' ', 'x']).map(|number| number.parse().unwrap()));
        format!("{written}![]({}){rest}", pixels(numbers[0], numbers[1], numbers[2]))
    })
}

fn cases(recording: &Value) -> Vec<Value> {
    let with_images = |case: &Value| with(case, json!({"inputs": illustrated(case["inputs"].as_str().unwrap())}));
    list(&recording["cases"]).iter().map(with_images).collect()
}

/// The tiny model that `record_vision.py` recorded under this name, with its tower and its processor.
pub fn tiny(name: &str) -> Tiny {
    let mut tiny = Tiny::new(&format!("vision/{name}"));
    for (name, value) in tiny.recording["scalars"].as_object().unwrap() {
        tiny.tensors.insert(name.clone(), (Vec::new(), vec![value.as_f64().unwrap() as f32]));
    }
    tiny.save("model.safetensors", &tiny.tensors);
    tiny
}

#[track_caller]
fn assert_recorded(server: &Server, recording: &Value, tolerance: f64) {
    check(server, &cases(recording), tolerance);
}

/// On one shard in whole prompts, and on two in chunks that end within images.
fn answers_as_transformers(name: &str) {
    let tiny = tiny(name);
    for flags in ["", "--num-shard 2 --max-batch-prefill-tokens 7"] {
        let server = tiny.launch().flags(flags).start();
        assert_recorded(&server, &tiny.recording, FLOAT32);
        // Now the prefix cache has the prompts.
        assert_recorded(&server, &tiny.recording, FLOAT32);
    }
}

macro_rules! families {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            answers_as_transformers(&stringify!($name).replace('_', "-"));
        }
    )*};
}

families! { smolvlm idefics3 gemma3 gemma4 gemma4_clipped mistral3 qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 }

/// Towers with the odd sizes of the published ones.
const ODD_SIZES: [&str; 2] = ["heads-of-72", "heads-of-80"];
/// Flags and their tolerances. A decoder this narrow is moved by up to 0.05 in bfloat16 and 0.1 in int8 on text alone.
const ROUNDED: [(&str, f64); 2] = [("--dtype bfloat16", 0.1), ("--quantize int8 --num-shard 2", 0.25)];

/// Compares only each prompt's first logprob, since rounding may change which tokens follow.
#[track_caller]
fn assert_first_logprobs(server: &Server, recording: &Value, tolerance: f64) {
    for case in cases(recording).iter().filter(|case| case["logprobs"].is_array()) {
        let reply =
            server.generate(case["inputs"].as_str().unwrap(), json!({"max_new_tokens": 1, "min_new_tokens": 1}));
        assert_near(&reply["details"]["tokens"][0]["logprob"], &case["logprobs"][0], tolerance);
    }
}

#[test]
fn the_odd_sizes_of_published_towers_work_in_every_precision() {
    for tiny in ODD_SIZES.map(tiny) {
        assert_recorded(&tiny.launch().start(), &tiny.recording, FLOAT32);
        for (flags, tolerance) in ROUNDED {
            assert_first_logprobs(&tiny.launch().flags(flags).start(), &tiny.recording, tolerance);
        }
    }
}

#[test]
fn smolvlm_256m_as_saved_in_bfloat16() {
    let recording = recorded("vision/smolvlm-256m");
    assert_recorded(&Launch::new(recording["model"].as_str().unwrap()).start(), &recording, 0.05);
}
