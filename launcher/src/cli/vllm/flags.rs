//! Every flag of `vllm serve` 0.33, and those of earlier versions that recipes still have: honoured, harmless or
//! refused by name.

use self::Takes::{Nothing, One, Optional, Several};
use self::Treatment::{As, Converted, Count, Harmless, RefusedUnless, When};
use super::values;

/// The values that follow a flag. One that takes nothing is a switch, which `--no-` before its name turns off.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    One,
    Optional,
    Several,
}

#[derive(Clone, Copy)]
pub enum Treatment {
    /// This flag of Penstock's takes the same values.
    As(&'static str),
    /// Likewise, for a count that may have a unit.
    Count(&'static str),
    /// A switch in this state stands for this flag. Its other state is Penstock's default.
    When(bool, &'static str),
    Converted(fn(&str) -> Result<Vec<String>, String>),
    /// It tunes vLLM's own parts, or asks for what is always so.
    Harmless,
    /// It is harmless with one of these values. Any other is refused, with this remedy.
    RefusedUnless(&'static [&'static str], &'static str),
}

#[derive(Clone, Copy)]
pub struct Flag {
    pub name: &'static str,
    /// All its names, joined by `|`.
    names: &'static str,
    pub takes: Takes,
    pub treatment: Treatment,
}

const OFF: &[&str] = &["false"];
const NEVER: &[&str] = &[];

const REPLICAS: &str = "start a server for each replica, and split one over its machine's GPUs with -tp";
const CONFIG: &str = "set the fields of the model's config.json with --hf-overrides";
const OWN_TOKENIZER: &str = "the model's own tokenizer is used. Put the other's files in a local copy of the model";
const CACHE_SIZE: &str = "size the KV cache in tokens, with --max-batch-total-tokens";
const OFFLOADING: &str = "weights and the KV cache stay on their device. To save memory, give --quantize";
const PROXY: &str = "the server speaks plain HTTP over TCP, at the root of its address. Put a proxy in front of it";
const PYTHON: &str = "Penstock runs no Python";
const LEAVE_OUT: &str = "Penstock does not implement it, so leave it out";

/// Each row has flags that are treated alike, with `|` between the names of one flag.
const TABLE: &[(Takes, Treatment, &str)] = &[
    // These two are taken out before the others are translated.
    (One, Harmless, "--model --config"),
    (One, As("--hostname"), "--host"),
    (One, As("--port"), "--port"),
    (Several, As("--api-key"), "--api-key"),
    (Several, As("--served-model-name"), "--served-model-name"),
    (One, As("--revision"), "--revision"),
    (One, As("--huggingface-hub-cache"), "--download-dir"),
    (One, As("--quantize"), "--quantization|-q"),
    (One, As("--hf-overrides"), "--hf-overrides"),
    (One, As("--chat-template"), "--chat-template"),
    (One, As("--default-chat-template-kwargs"), "--default-chat-template-kwargs"),
    (One, As("--override-generation-config"), "--override-generation-config"),
    (One, As("--otlp-endpoint"), "--otlp-traces-endpoint"),
    (One, As("--graceful-termination-timeout"), "--shutdown-timeout"),
    (One, As("--speculate"), "--spec-tokens"),
    (One, As("--draft-model-id"), "--spec-model"),
    (Several, As("--allowed-media-domains"), "--allowed-media-domains"),
    (One, As("--mm-processor-kwargs"), "--mm-processor-kwargs"),
    (One, Count("--num-shard"), "--tensor-parallel-size|-tp"),
    (One, Count("--max-batch-size"), "--max-num-seqs --max-num-active-seqs"),
    (One, Count("--max-batch-prefill-tokens"), "--max-num-batched-tokens"),
    (One, Count("--max-concurrent-requests"), "--max-num-queued-reqs"),
    (Nothing, When(false, "--disable-prefix-cache"), "--enable-prefix-caching"),
    (Nothing, When(true, "--cuda-graphs=0"), "--enforce-eager"),
    (Nothing, When(true, "--max-images=0"), "--language-model-only"),
    (Nothing, When(true, "--image-cache-bytes=0"), "--disable-mm-preprocessor-cache"),
    (One, Converted(values::limit_mm_per_prompt), "--limit-mm-per-prompt"),
    (One, Converted(values::mm_processor_cache_gb), "--mm-processor-cache-gb"),
    (One, Converted(values::max_model_len), "--max-model-len"),
    (One, Converted(values::max_logprobs), "--max-logprobs"),
    (One, Converted(values::gpu_memory_utilization), "--gpu-memory-utilization|--device-memory-utilization"),
    (One, Converted(values::dtype), "--dtype"),
    (One, Converted(values::kv_cache_dtype), "--kv-cache-dtype"),
    (One, Converted(values::generation_config), "--generation-config"),
    (One, Converted(values::runner), "--runner --convert --task"),
    (One, Converted(values::allowed_origins), "--allowed-origins"),
    (One, Converted(values::speculative_config), "--speculative-config|-sc"),
    (One, Converted(values::spec_method), "--spec-method"),
    // The rows from here on are refused.
    (
        One,
        RefusedUnless(&["1"], REPLICAS),
        "--data-parallel-size|-dp --data-parallel-size-local|-dpl --pipeline-parallel-size|-pp --nnodes|-n
         --prefill-context-parallel-size|-pcp",
    ),
    (One, RefusedUnless(&["0"], REPLICAS), "--node-rank|-r --data-parallel-rank|-dpn --data-parallel-start-rank|-dpr"),
    (Nothing, RefusedUnless(OFF, REPLICAS), "--headless"),
    (One, RefusedUnless(NEVER, "choose the GPUs with CUDA_VISIBLE_DEVICES"), "--device-ids"),
    (One, RefusedUnless(NEVER, CONFIG), "--hf-config-path --rope-scaling --rope-theta"),
    (Nothing, RefusedUnless(OFF, CONFIG), "--disable-sliding-window"),
    (
        One,
        RefusedUnless(&["{}"], "a model is pooled as the files of sentence-transformers in its folder say"),
        "--pooler-config --override-pooler-config",
    ),
    (One, RefusedUnless(NEVER, OWN_TOKENIZER), "--tokenizer --tokenizer-revision"),
    (
        One,
        RefusedUnless(&["auto", "hf", "slow", "mistral"], "leave it out, and give --chat-template if the model has none"),
        "--tokenizer-mode",
    ),
    (
        One,
        RefusedUnless(
            &["auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "pt", "npcache", "mistral", "gguf", "bitsandbytes"],
            "the weights are read from safetensors, PyTorch's files or GGUF",
        ),
        "--load-format",
    ),
    (Optional, RefusedUnless(&["true", "True"], "set the variable HF_TOKEN"), "--hf-token"),
    (Several, As("--lora-modules"), "--lora-modules"),
    (One, RefusedUnless(NEVER, CACHE_SIZE), "--kv-cache-memory-bytes --num-gpu-blocks-override"),
    (One, RefusedUnless(&["0"], OFFLOADING), "--cpu-offload-gb --offload-group-size --kv-offloading-size"),
    (
        One,
        RefusedUnless(NEVER, "a server keeps its caches to itself, and both prefills and decodes"),
        "--kv-transfer-config --kv-events-config --ec-transfer-config",
    ),
    (One, RefusedUnless(NEVER, PROXY), "--ssl-keyfile --ssl-certfile --ssl-ca-certs --uds --root-path --grpc-port"),
    (Nothing, RefusedUnless(OFF, PROXY), "--grpc"),
    (Several, RefusedUnless(NEVER, PYTHON), "--logits-processors"),
    (One, RefusedUnless(&["auto"], PYTHON), "--worker-cls"),
    (
        One,
        RefusedUnless(NEVER, PYTHON),
        "--middleware --io-processor-plugin --worker-extension-cls --scheduler-cls --model-class-overrides",
    ),
    (One, RefusedUnless(&["fcfs"], "a request has no priority; give its key a weight in --api-keys-file"), "--scheduling-policy"),
    (One, RefusedUnless(NEVER, "logprobs are taken after penalties and temperature"), "--logprobs-mode"),
    (One, RefusedUnless(&["assistant"], LEAVE_OUT), "--response-role"),
    (One, RefusedUnless(&["auto"], "set `strict` on a request's tools"), "--tool-strict-level"),
    (
        Nothing,
        RefusedUnless(OFF, "each request can ask for it with a field of its own"),
        "--return-tokens-as-token-ids --enable-force-include-usage",
    ),
    (
        One,
        RefusedUnless(NEVER, LEAVE_OUT),
        "--tool-server --reasoning-effort-map --quantization-config --watermark-config --diffusion-config|-dc
         --weight-transfer-config --aux-output-config --max-num-queued-tokens",
    ),
    (Several, RefusedUnless(NEVER, LEAVE_OUT), "--kv-cache-dtype-skip-layers"),
    (
        Nothing,
        RefusedUnless(OFF, LEAVE_OUT),
        "--skip-tokenizer-init --tokens-only --enable-scale-out --enable-prompt-embeds --enable-return-routed-experts
         --return-sampling-mask --enable-trace-replay --enable-per-request-metrics --mm-encoder-only --omni",
    ),
    // The formats of tool calls and of reasoning follow from the model's chat template.
    (Nothing, Harmless, "--enable-auto-tool-choice --enable-reasoning --exclude-tools-when-tool-choice-none"),
    (
        One,
        Harmless,
        "--tool-call-parser --tool-parser-plugin|--tool-call-parser-plugin
         --reasoning-parser --reasoning-parser-plugin --reasoning-config
         --chat-template-content-format --structured-outputs-config --guided-decoding-backend --cohere-format
         --anthropic-disabled-thinking-effort",
    ),
    // These are about loading.
    (Nothing, Harmless, "--trust-remote-code --allow-deprecated-quantization --use-tqdm-on-load"),
    (
        One,
        Harmless,
        "--code-revision --config-format --model-impl --model-loader-extra-config --pt-load-map-location
         --safetensors-load-strategy --safetensors-prefetch-num-threads --safetensors-prefetch-block-size
         --max-parallel-loading-workers",
    ),
    (Several, Harmless, "--ignore-patterns"),
    // These choose kernels, and how they are compiled.
    (
        Nothing,
        Harmless,
        "--disable-cascade-attn --disable-custom-all-reduce --enable-flashinfer-autotune --monokernel --use-fp64-gumbel
         --enable-mamba-cache-stochastic-rounding --use-replayssm --enable-flash-late-interaction --calculate-kv-scales",
    ),
    (
        One,
        Harmless,
        "--seed --attention-backend --attention-config|-ac --compilation-config|-cc --optimization-level|-O
         --performance-mode --kernel-config --ir-op-priority --moe-backend --linear-backend --mamba-backend
         --mamba-ssu-algorithm --mamba-cache-philox-rounds --gdn-prefill-backend --kda-prefill-backend
         --kda-decode-backend --sparse-indexer-topk-backend --max-cudagraph-capture-size --max-seq-len-to-capture
         --replayssm-buffer-len --engram-config --additional-config",
    ),
    (Several, Harmless, "--cudagraph-capture-sizes --cuda-graph-sizes"),
    // These tune the scheduler and the caches.
    (
        Nothing,
        Harmless,
        "--enable-chunked-prefill --async-scheduling --disable-hybrid-kv-cache-manager --scheduler-reserve-full-isl
         --long-prefill-token-threshold-adaptive --kv-sharing-fast-prefill --swa-bounded-replay
         --enable-mamba-shared-prefix-checkpoint --enable-sleep-mode --sleep-mode-offload-cudagraph
         --enable-cumem-allocator --enable-nccl-comm-suspend",
    ),
    (
        One,
        Harmless,
        "--block-size --swap-space --preemption-mode --num-scheduler-steps --max-num-scheduled-tokens --watermark
         --long-prefill-token-threshold --max-num-partial-prefills --max-long-partial-prefills --stream-interval
         --prefill-schedule-interval --prefix-caching-hash-algo --prefix-cache-retention-interval --prefix-match-unit
         --mamba-cache-dtype --mamba-ssm-cache-dtype --mamba-block-size --mamba-cache-mode --sleep-mode-backend
         --kv-offloading-backend --offload-backend --offload-num-in-group --offload-prefetch-step",
    ),
    (Several, Harmless, "--sleep-preserve-parameter-names --cpu-offload-params --offload-params"),
    // These arrange the work among the processes and GPUs that the other flags ask for.
    (
        Nothing,
        Harmless,
        "--enable-expert-parallel|-ep --enable-ep-weight-filter --enable-elastic-ep --enable-eplb --enable-dbo
         --enable-hc-sp --enable-batch-sharded-sampling --enable-shm-tensor-arena --enable-fault-tolerance --numa-bind
         --dcp-q-replicate --data-parallel-hybrid-lb|-dph --data-parallel-external-lb|-dpe
         --data-parallel-multi-port-external-lb|-dpm --disable-nccl-for-dp-synchronization --ray-workers-use-nsight
         --disable-frontend-multiprocessing",
    ),
    (
        One,
        Harmless,
        "--distributed-executor-backend --master-addr --master-port --distributed-timeout-seconds
         --cpu-distributed-timeout-seconds --decode-context-parallel-size|-dcp --dcp-comm-backend
         --dcp-kv-cache-interleave-size --cp-kv-cache-interleave-size --data-parallel-address|-dpa
         --data-parallel-rpc-port|-dpp --data-parallel-backend|-dpb --data-parallel-supervisor-port --dp-sync-interval
         --dp-supervisor-probe-interval-s --dp-supervisor-probe-timeout-s --dp-supervisor-probe-failure-threshold
         --all2all-backend --ubatch-size --elastic-ep-max-dp-size --dbo-decode-token-threshold
         --dbo-prefill-token-threshold --eplb-config --expert-placement-strategy --fault-tolerance-config
         --watchdog-config --api-server-count|-asc --renderer-num-workers",
    ),
    (Several, Harmless, "--numa-bind-nodes --numa-bind-cpus"),
    // These tune how vLLM handles media, or allow what a request is refused for here: video, embeddings and local files.
    (
        Nothing,
        Harmless,
        "--enable-mm-embeds --interleave-mm-strings --skip-mm-profiling --mm-device-do-normalize
         --disable-chunked-mm-input --trust-request-mm-kwargs",
    ),
    (
        One,
        Harmless,
        "--allowed-local-media-path --media-io-kwargs --mm-processor-device
         --mm-processor-cache-type --mm-hasher-algorithm --mm-shm-cache-max-object-size-mb
         --mm-encoder-tp-mode --mm-encoder-attn-backend --mm-encoder-attn-dtype --mm-encoder-fp8-scale-path
         --mm-encoder-fp8-scale-save-path --mm-encoder-fp8-scale-save-margin --mm-tensor-ipc --mm-ipc-gpu-memory-gb
         --video-pruning-rate --video-pruning-method --ec-manager-config",
    ),
    // Adapters need no switch and may have any rank, and --lora-memory-bytes says how many are loaded.
    (
        Nothing,
        Harmless,
        "--enable-lora --enable-tower-connector-lora --fully-sharded-loras --specialize-active-lora
         --enable-mixed-moe-lora-format --enable-moe-shared-loras",
    ),
    (One, Harmless, "--max-loras --max-lora-rank --lora-dtype --max-cpu-loras --max-lora-cls-labels"),
    (Several, RefusedUnless(NEVER, "every module that an adapter was trained on is adapted"), "--lora-target-modules"),
    (One, RefusedUnless(NEVER, "a request gets only the adapter that it names"), "--default-mm-loras"),
    // These are about logs, metrics and profiles.
    (
        Nothing,
        Harmless,
        "--enable-log-requests --disable-log-requests --disable-log-stats --enable-log-outputs --enable-log-deltas
         --log-error-stack --aggregate-engine-logging --disable-uvicorn-access-log --kv-cache-metrics
         --cudagraph-metrics --enable-mfu-metrics --enable-layerwise-nvtx-tracing --enable-logging-iteration-details
         --jit-monitor-verbose --enable-server-load-tracking --fail-on-environ-validation",
    ),
    (
        One,
        Harmless,
        "--log-level --logging-config --log-config-file --uvicorn-log-level --max-log-len
         --disable-access-log-for-endpoints --show-hidden-metrics-for-version --per-request-spec-decode-metrics
         --kv-cache-metrics-sample --custom-histogram-buckets --jit-monitor-mode --profiler-config",
    ),
    (Several, Harmless, "--collect-detailed-traces"),
    // These tune the HTTP server.
    (
        Nothing,
        Harmless,
        "--enable-prompt-tokens-details --enable-request-id-headers --enable-tokenizer-info-endpoint --allow-credentials
         --disable-fastapi-docs --enable-offline-docs --enable-ssl-refresh --trust-request-chat-template
         --cohere-is-reasoning-model",
    ),
    (
        One,
        Harmless,
        "--allowed-methods --allowed-headers --sse-keep-alive-interval --fingerprint-mode --fingerprint-value
         --h11-max-incomplete-event-size --h11-max-header-count --ssl-cert-reqs --ssl-ciphers",
    ),
];

pub fn all() -> impl Iterator<Item = Flag> {
    TABLE.iter().flat_map(|&(takes, treatment, row)| {
        let flag = move |names: &'static str| Flag {
            name: names.split_once('|').map_or(names, |(first, _)| first),
            names,
            takes,
            treatment,
        };
        row.split_whitespace().map(flag)
    })
}

/// The flag with this name, and whether the name turns it on.
pub fn named(name: &str) -> Option<(Flag, bool)> {
    let find = |name: &str| all().find(|flag| flag.names.split('|').any(|known| known == name));
    let negated = || find(&opposite(name)).filter(|flag| flag.takes == Nothing).map(|flag| (flag, false));
    find(name).map(|flag| (flag, true)).or_else(negated)
}

/// The one flag whose name begins with `start`.
pub fn abbreviated(start: &str) -> Option<(Flag, bool)> {
    let mut candidates = all().filter(|flag| start.starts_with("--") && flag.name.starts_with(start));
    candidates.next().filter(|_| candidates.next().is_none()).map(|flag| (flag, true))
}

/// Turns `--switch` into `--no-switch`, and back.
pub fn opposite(name: &str) -> String {
    name.strip_prefix("--no-").map_or_else(|| name.replacen("--", "--no-", 1), |switch| format!("--{switch}"))
}
