//! What must hold for every family, besides the answers that `parity` checks.

use serde_json::{Value, json};

use crate::parity::tiny_models;
use crate::supervision::{freeze, kill_a_shard};
use crate::support::{Launch, Tiny, assert_mentions, at_once, column, with};

#[test]
fn every_family_keeps_to_a_grammar_with_beams_while_quantized_and_after_a_restart() {
    let grammar = json!({"type": "regex", "value": "( ?t[4-9]){40}"});
    let base = json!({"max_new_tokens": 24, "details": true, "grammar": grammar});
    let bodies = [json!({"num_beams": 3}), json!({"seed": 7, "temperature": 1.2})]
        .map(|more| json!({"inputs": "t5 t6 t7 t8 t9", "parameters": with(&base, more)}));
    for name in tiny_models() {
        let tiny = Tiny::new(&name);
        let server = tiny.launch().flags("--quantize int8 --threads 1 --max-batch-total-tokens 1024").start();
        let calm = at_once(&bodies, |body| Vec::from_iter(server.events("/generate_stream", body)));
        for events in &calm {
            // BART's generation config forces the last token that is allowed to end the text.
            let is_allowed = |id: &Value| (4..10).contains(&id.as_u64().unwrap());
            let is_cut = events.len() == 24 && events[23]["details"]["finish_reason"] == "length";
            assert!(is_cut && column(&events[..23], "/token/id").iter().all(is_allowed), "{name}: {events:?}");
        }
        freeze(&server);
        let streams = std::thread::scope(|scope| {
            let streams = scope.spawn(|| at_once(&bodies, |it| Vec::from_iter(server.events("/generate_stream", it))));
            kill_a_shard(&server);
            streams.join().unwrap()
        });
        assert_eq!(streams, calm, "{name}");
    }
}

#[test]
fn inspect_gives_the_heads_of_latent_attention_as_the_config_does() {
    let tiny = Tiny::new("deepseek-v3");
    let inspect = |flags: &str| Launch::inspect(tiny.folder()).flags(flags).output().1;
    let (report, config) = (serde_json::from_str::<Value>(&inspect("--json")).unwrap(), &tiny.recording["config"]);
    let (shape, latent) = (&report["decoder"], &config["kv_lora_rank"]);
    assert_eq!([&shape["head_size"], &shape["latent_size"]], [&config["qk_head_dim"], latent]);
    assert_mentions(&inspect(""), &[&format!("and a latent of {latent}")]);
}
