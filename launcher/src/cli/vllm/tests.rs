use std::collections::HashSet;

use clap::Parser;

use super::flags::{self, Treatment};
use super::*;
use crate::cli::Cli;

/// Penstock's flags for the `line` after `serve`, which clap must then take.
fn translated(line: &str, variables: &[(&str, &str)]) -> Result<Option<String>, String> {
    let words = line.split_whitespace().map(String::from).collect();
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    let Some(Translation { flags, .. }) = Translation::of(words, variables, &Cli::serve_flags())? else {
        return Ok(None);
    };
    let parsed = Cli::try_parse_from(["penstock", "serve"].map(String::from).iter().chain(&flags));
    parsed.map(|_| Some(flags[1..].join(" "))).map_err(|error| error.to_string())
}

#[test]
fn each_spelling_of_vllms_parser_becomes_penstocks_flags() {
    for (line, own) in [
        ("m --host ::1 -tp 2 --max_model_len=8K", "--hostname=::1 --num-shard=2 --max-total-tokens=8192"),
        ("--trust-remote-code m --max-model-len 25.6k", "--max-total-tokens=25600"),
        ("--model m --max-model-len -1 --dtype auto -q None --tokenizer m", ""),
        ("--threads 2 --json-output m -p8 --dtype half", "--dtype=float16 --threads 2 --json-output -p8"),
        ("m --tensor-parallel 4 -pp 1 -O3 -cc.mode=3 --cudagraph-capture-sizes 1 2", "--num-shard=4"),
        ("m --no-enable-prefix-caching --enforce-eager", "--disable-prefix-cache --cuda-graphs=0"),
        ("m --no-enable-prefix-caching --enable-prefix-caching --no-enforce-eager", ""),
        (
            "m --limit-mm-per-prompt.image 4 --allowed-media-domains a.b c",
            "--max-images=4 --allowed-media-domains a.b c",
        ),
        (r#"m --limit-mm-per-prompt {"image":{"count":2},"video":0}"#, "--max-images=2"),
        ("m --limit-mm-per-prompt video=0,image=3 --mm-processor-cache-gb 0", "--max-images=3 --image-cache-bytes=0"),
        (r#"m --limit-mm-per-prompt {"video":0} --language-model-only"#, "--max-images=0"),
        ("m --served-model-name a b --api-key k", "--served-model-name a b --api-key=k"),
        (r#"m --allowed-origins ["*"] --kv-cache-dtype bfloat16"#, "--cors-allow-origin=* --kv-cache-dtype=auto"),
        ("m --speculative-config.method qwen3_next_mtp --speculative_config.num_speculative_tokens 2", "--speculate=2"),
        (r#"m --speculative-config {"method":"eagle3","model":"d"}"#, "--draft-model-id=d"),
        (
            r#"m --override-generation-config {"top_k":1} --override-generation-config.top_p 0.5"#,
            r#"--override-generation-config={"top_k":1,"top_p":0.5}"#,
        ),
    ] {
        assert_eq!(translated(line, &[]), Ok(Some(format!("--model-id=m {own}").trim_end().into())), "{line}");
    }
}

#[test]
fn a_line_of_only_penstocks_flags_is_left_to_sagemakers_conventions() {
    for line in ["", "--help", "-h", "--model-id m --port 1 --dtype float16 --trust-remote-code", "--quantization fp8"]
    {
        assert_eq!(translated(line, &[("VLLM_API_KEY", "k")]), Ok(None), "{line}");
    }
}

#[test]
fn a_flag_overrides_its_variable_and_an_empty_variable_is_unset() {
    let variables = [("VLLM_API_KEY", "k"), ("VLLM_BATCH_INVARIANT", "1"), ("VLLM_MAX_N_SEQUENCES", ""), ("PATH", "/")];
    let own = "--api-key=k --batch-invariant --model-id=m --api-key=j";
    assert_eq!(translated("m --api-key j", &variables), Ok(Some(own.into())));
    assert_eq!(translated("m", &[("VLLM_USE_MODELSCOPE", "False")]), Ok(Some("--model-id=m".into())));
}

#[test]
fn a_refusal_names_the_flag_and_never_a_secret() {
    for (line, word) in [
        ("m -dp 8", "--data-parallel-size"),
        ("m --lora-target-modules q_proj", "--lora-target-modules"),
        ("m --rope-scaling.factor 4", "--hf-overrides"),
        ("m --tokenizer other", "--tokenizer"),
        ("m --load-format dummy", "--load-format"),
        ("m --hf-token sesame", "HF_TOKEN"),
        ("m --max-model-len 0", "--max-model-len"),
        ("m --max-model-len", "needs a value"),
        ("m --gpu-memory-utilization 90", "--gpu-memory-utilization"),
        ("m --enforce-eager=false", "takes no value"),
        ("m --speculative-config.method dflash", "dflash"),
        ("m --speculative-config 1 --speculative-config.method mtp", "no JSON object"),
        ("m --config nowhere.yaml", "nowhere.yaml"),
        ("m --max", "--max"),
        ("m sesame", "one model"),
        ("m --model-id other", "one model"),
        ("m --allowed-origins []", "at least one origin"),
    ] {
        let refusal = translated(line, &[]).unwrap_err();
        assert!(refusal.contains(word) && !refusal.contains("sesame"), "{line}: {refusal}");
    }
}

#[test]
fn each_flag_is_listed_once_and_the_manual_names_those_that_matter() {
    let (mut seen, manual) = (HashSet::new(), include_str!("../../../../docs/from-vllm.md"));
    for flag in flags::all() {
        assert!(seen.insert(flag.name), "{} is listed twice", flag.name);
        let is_harmless = matches!(flag.treatment, Treatment::Harmless);
        assert!(is_harmless || manual.contains(&format!("`{}`", flag.name)), "the manual lacks {}", flag.name);
    }
}
