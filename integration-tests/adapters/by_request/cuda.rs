//! The same on the stand-ins for a GPU.

use super::{beside, cases_of, scaled, tokens};
use crate::cuda::{assert_near, on_gpu, traced};
use crate::parity::check;
use crate::support::{Tiny, at_once};

#[test]
#[ignore = "needs the stand-ins"]
fn adapters_answer_as_peft_does_beside_their_base() {
    let whole = ["llama", "gpt2", "embeddings", "bias", "token-rows", "t5", "experts", "latent"].map(|name| (name, ""));
    for (name, flags) in whole.into_iter().chain([("bias", "--num-shard 2")]) {
        let (adapter, base) = Tiny::adapter(&format!("lora-{name}"));
        let server = beside(on_gpu(&base), &[("tuned", &adapter)]).flags("--dtype float32").flags(flags).start();
        let cases = [cases_of(&adapter, Some("tuned")), cases_of(&base, None)];
        check(&server, &[&cases[0][1..3], &cases[1][1..3]].concat(), 2e-3);
    }
}

#[test]
#[ignore = "needs the stand-ins"]
fn steps_with_adapters_have_graphs_of_their_own() {
    let ((first, base), second) = (Tiny::adapter("lora-llama"), scaled("lora-llama", -1.0));
    let (adapters, names) = ([("a", &first), ("b", &second)], [Some("a"), Some("b"), None]);
    let (calls, server) = traced(beside(on_gpu(&base), &adapters).flags("--dtype float32 --speculate 0"));
    let on_cpu = beside(base.launch(), &adapters).start();
    for name in names {
        let before = calls().len();
        assert_near(&tokens(&server, name), &tokens(&on_cpu, name), 2e-3);
        let [launches, captures] = ["graph-launch", "capture"].map(|call| calls()[before..].matches(call).count());
        assert!(launches >= 8 && (name.is_some() || captures == 0), "{name:?}: {launches} and {captures}");
    }

    let invariant = beside(on_gpu(&base), &adapters).flags("--batch-invariant").start();
    let alone = names.map(|name| tokens(&invariant, name));
    assert_eq!(at_once(&names, |name| tokens(&invariant, *name)), alone);
    assert_eq!(alone[2], tokens(&on_gpu(&base).flags("--batch-invariant").start(), None));
}
