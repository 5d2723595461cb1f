//! `penstock bench`: the shape of its report and the arithmetic in it, never a speed.

use std::process::Command;

use serde_json::{Value, json};

use crate::selftest::{penstock, run, standins};
use crate::support::{Tiny, assert_mentions, column, list};

fn bench(flags: &str) -> Command {
    penstock(&format!("bench --rounds 1 --decode-steps 2 {flags}"))
}

/// The report, once each phase's rates are seen to follow from its work and its time.
fn report(command: &mut Command) -> Value {
    let report: Value = serde_json::from_str(&run(command.arg("--json")).success()).unwrap();
    let number = |value: &Value| value.as_f64().filter(|&number| number > 0.0).unwrap();
    for size in list(&report["sizes"]).iter().filter(|size| size["skipped"].is_null()) {
        for (phase, peak) in [("prefill", "peak_operations_per_second"), ("decode", "peak_bytes_per_second")] {
            let [tokens, seconds, speed, work, share] =
                ["tokens", "seconds", "tokens_per_second", "work", "share_of_peak"].map(|it| number(&size[phase][it]));
            for ratio in [speed * seconds / tokens, share * number(&report[peak]) * seconds / work] {
                assert!((ratio - 1.0).abs() < 1e-9, "{size}");
            }
        }
    }
    report
}

/// The operations of the prefill and the bytes of the decode, for 3 sequences of 10 tokens and 2 steps in float16.
fn work(shape: &str) -> [usize; 2] {
    let report =
        report(&mut bench(&format!("--device cpu --dtype float16 --shape {shape} --batch-sizes 3 --lengths 10")));
    ["prefill", "decode"].map(|phase| report["sizes"][0][phase]["work"].as_f64().unwrap().round() as usize)
}

const HEAD: usize = 61 * 32;

#[test]
fn a_decoders_work_follows_from_its_shape() {
    let (attention, feed_forward, key_bytes) = (64 * 32 + 32 * 32, 3 * 48 * 32, 2 * 16 * 2);
    // Rows see 55 keys in all, and only the last goes through the second layer's feed-forward.
    let multiply_adds = 2 * (10 * attention + 2 * 32 * 55) + 11 * feed_forward + HEAD;
    let bytes = 2 * 2 * (2 * (attention + feed_forward) + HEAD) + 3 * 2 * (11 + 12) * key_bytes;
    assert_eq!(work("tiny-llama"), [3 * 2 * multiply_adds, bytes]);
}

#[test]
fn a_mixtures_work_counts_only_the_experts_that_are_used() {
    let (attention, router, expert, key_bytes) = (64 * 32 + 32 * 32, 4 * 32, 3 * 24 * 32, 2 * 16 * 2);
    let multiply_adds = 2 * (10 * attention + 2 * 32 * 55) + 11 * (router + 2 * expert) + HEAD;
    // Three rows that each take half of the four experts leave an eighth of them unread.
    let bytes = 2 * 2 * (2 * (attention + router + 4 * expert * 7 / 8) + HEAD) + 3 * 2 * (11 + 12) * key_bytes;
    assert_eq!(work("tiny-mixtral"), [3 * 2 * multiply_adds, bytes]);
}

#[test]
fn an_encoder_decoder_prefills_its_source_and_decodes_without_its_encoder() {
    // On the CPU, T5's cache is float32.
    let (projection, feed_forward, key_bytes) = (24 * 32, 3 * 48 * 32, 2 * 24 * 4);
    let encoder = 10 * (4 * projection + feed_forward) + 2 * 24 * 100;
    let decoder = 10 * 2 * projection + 6 * projection + feed_forward + 2 * 24 * 11;
    let bytes = 2 * 2 * (2 * (6 * projection + feed_forward) + HEAD) + 3 * 2 * (12 + 13) * key_bytes;
    assert_eq!(work("tiny-t5"), [3 * 2 * (2 * (encoder + decoder) + HEAD), bytes]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn bfloat16_weights_count_as_12_bits_and_their_scales() {
    let report = report(&mut bench("--device cpu --dtype bfloat16 --shape tiny-llama --layers 1 --sizes 1x4"));
    let rows_of = |inputs: usize, rows: usize| rows * (inputs * 3 / 2 + 4);
    assert_eq!(report["weight_bytes"], rows_of(32, 2 * 61 + 96 + 2 * 48) + rows_of(48, 32) + 4 * 3 * 32);
}

#[test]
fn every_size_of_a_checkpoint_is_measured() {
    // Its windowed and full layers make several cache groups, and its prompts take several steps.
    let tiny = Tiny::new("gemma2");
    let flags = "--device cpu --batch-sizes 1,3 --lengths 4,20 --prefill-tokens 8 --dtype float16 --model-id";
    let report = report(bench(flags).arg(tiny.folder()));
    assert_eq!(report["dtype"], "float16");
    assert_eq!(json!(column(list(&report["sizes"]), "/prefill/tokens")), json!([4, 20, 12, 60]));
    assert_eq!(json!(column(list(&report["sizes"]), "/decode/tokens")), json!([2, 2, 6, 6]));
}

#[test]
fn the_table_has_a_line_for_each_size_and_says_why_one_is_skipped() {
    let table = run(&mut bench("--device cpu --shape tiny-llama --batch-sizes 2 --lengths 255,254")).success();
    let lines: Vec<&str> = table.lines().skip_while(|line| !line.starts_with("batch")).collect();
    assert_eq!(lines[1], "    2     255  skipped: it needs 257 positions, and the model has 256");
    assert!(lines.len() == 3 && lines[2].starts_with("    2     254") && lines[2].ends_with('%'), "{table}");
}

#[test]
fn named_sizes_of_a_shallower_shape_are_also_written_to_a_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let flags = "--device cpu --dtype float16 --shape tiny-llama --layers 1 --sizes 3x4,1x20 --report";
    let report = report(bench(flags).arg(file.path()));
    assert_eq!(json!(column(list(&report["sizes"]), "/prefill/tokens")), json!([12, 20]));
    assert_eq!(report["weight_bytes"], 2 * (2 * HEAD + 96 * 32 + 3 * 48 * 32) + 4 * 3 * 32);
    assert_eq!(serde_json::from_reader::<_, Value>(file).unwrap(), report);
}

#[test]
fn bad_flags_are_refused() {
    run(&mut bench("--device cpu")).assert_fails_with(&["--model-id", "--shape"]);
    run(&mut bench("--shape llama-9")).assert_fails_with(&["llama-3-8b", "gpt-j-6b", "flan-t5-xl"]);
    run(&mut bench("--shape tiny-t5 --model-id other")).assert_fails_with(&["cannot be used with"]);
    run(&mut bench("--shape tiny-t5 --batch-sizes 1,0")).assert_fails_with(&["--batch-sizes"]);
    run(&mut bench("--shape tiny-t5 --sizes 1x4,0x4")).assert_fails_with(&["--sizes", "64x1024"]);
    run(&mut bench("--shape tiny-t5 --device cpu --profile")).assert_fails_with(&["--profile", "CPU"]);
}

#[test]
#[ignore = "needs the stand-ins: kernels/cuda/test runs it"]
fn cuda_decodes_by_graph_and_skips_what_does_not_fit() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let on_gpu = |flags: &str| {
        let mut command = bench(&format!("--device cuda {flags}"));
        command.env("LD_LIBRARY_PATH", standins()).env("STANDIN_MEMORY", (64 << 20).to_string());
        command
    };
    let flags = "--shape tiny-llama --batch-sizes 2,4096 --lengths 130 --prefill-tokens 130 --batch-invariant";
    let report = report(on_gpu(flags).env("STANDIN_TRACE", trace.path()));
    assert_eq!((&report["batch_invariant"], &report["sizes"][0]["decode"]["tokens"]), (&json!(true), &json!(4)));
    assert_mentions(report["sizes"][1]["skipped"].as_str().unwrap(), &["its cache takes", "there is room for"]);
    let trace = std::fs::read_to_string(trace.path()).unwrap();
    let calls_cublaslt = trace.lines().any(|line| line.ends_with(" matmul") && !line.contains("launch"));
    assert!(trace.contains("graph-launch") && !calls_cublaslt);

    run(&mut on_gpu("--shape llama-3-8b")).assert_fails_with(&["bfloat16 weights take 14.96 GiB", "--dtype"]);
}
