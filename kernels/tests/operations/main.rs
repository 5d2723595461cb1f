//! Each CPU operation against the reference, at odd sizes and on every instruction set that this processor has, and
//! each row against itself in another batch, on another number of threads.
//!
//! For an emulator, `OPERATIONS_KERNELS` names the sets, with commas between, and `OPERATIONS_QUICK=1` keeps cases small.

mod activations;
mod attention;
mod collectives;
mod integers;
mod layers;
mod moe;
mod sampling;
mod saved;
mod storing;

use std::env;

use penstock_kernels::checks::{Operation, Plan, Subject, Verdict, check_matmuls};
use penstock_kernels::cpu::{Cpu, Isa};
use penstock_kernels::{Dtype, Fusion, MatmulShape};

/// It leaves out `avx512-zen`, which differs from the next set only in using Winograd's inner product for a layer's
/// matrix.
fn instruction_sets() -> Vec<Isa> {
    let all = all_instruction_sets();
    all.iter().copied().filter(|isa| isa.name() != "avx512-zen" || all.len() == 1).collect()
}

fn all_instruction_sets() -> Vec<Isa> {
    let Ok(names) = env::var("OPERATIONS_KERNELS") else { return Isa::available() };
    names.split(',').map(|name| Isa::named(name).unwrap_or_else(|| panic!("this processor has no {name}"))).collect()
}

fn is_quick() -> bool {
    env::var_os("OPERATIONS_QUICK").is_some_and(|value| !value.is_empty())
}

/// `check` is also told whether its subjects have fixed point.
fn holds_on_each_cpu(check: impl Fn(&[Subject<Cpu>], bool) -> Vec<Verdict>) {
    for sets in instruction_sets().chunk_by(|a, b| a.has_fixed_point() == b.has_fixed_point()) {
        let cpus: Vec<_> = sets.iter().map(|&isa| [3, 1].map(|threads| Cpu::new(isa, threads).unwrap())).collect();
        let subjects: Vec<_> =
            cpus.iter().map(|[backend, again]| Subject { backend, again, invariant: true }).collect();
        for (isa, verdict) in sets.iter().zip(check(&subjects, sets[0].has_fixed_point())) {
            assert!(verdict.unwrap_or_else(|fault| panic!("{}: {fault}", isa.name())).cases > 0);
        }
    }
}

macro_rules! tests {
    ($($name:ident: $operation:ident,)*) => {$(
        #[test]
        fn $name() {
            holds_on_each_cpu(|cpus, fixed_point| Operation::$operation.check(cpus, Plan { small: is_quick(), on_gpu: false, fixed_point }));
        }
    )*};
}

tests! {
    an_embedding_is_a_row_of_the_packed_matrix: Embed,
    adding_and_norming_is_the_references: AddNorm,
    norming_some_groups_is_the_references: NormGroups,
    gating_is_the_references: Gate,
    cosines_and_sines_hold_at_far_positions: Angles,
    a_matmul_is_the_references_and_its_rows_do_not_depend_on_their_batch: Matmul,
    each_head_is_multiplied_by_its_own_matrix_in_any_batch: MatmulHeads,
    activations_hold_far_from_zero: FarActivations,
    a_moe_is_the_references_and_its_rows_do_not_depend_on_their_batch: Moe,
    a_lora_is_added_as_if_it_were_merged_in_any_batch: Lora,
    attention_is_the_references_and_the_same_in_chunks_of_any_size: Attention,
    rows_that_share_a_source_attend_as_they_would_alone: CrossAttention,
    two_sets_of_keys_share_one_softmax: MergedAttention,
    runs_of_rows_are_summed: SumRows,
    sparse_attention_selects_and_attends_as_the_reference_does_in_chunks_of_any_size: SparseAttention,
    every_attention_over_an_8_bit_kv_cache_is_the_references_in_any_batch: KvCodes,
    residual_streams_are_gated_mixed_and_normed_as_the_references: Streams,
    blocks_are_copied_in_order: CopyBlock,
    a_recurrent_convolution_is_the_references_however_its_sequences_are_cut: Convolution,
    a_recurrent_scan_is_the_references_however_its_sequences_are_cut: Scan,
    a_recurrent_layers_gated_norm_is_the_references: GatedNorm,
    a_choice_is_the_references: Sample,
    a_bad_row_fails_alone_and_the_harshest_filters_leave_the_best_token: SampleAtExtremes,
    a_choice_can_be_collected_later: SampleAsync,
    a_lone_shards_collectives_change_nothing: Collectives,
    a_layers_operations_feed_each_other: Chain,
    repeated_work_takes_each_steps_inputs: Replay,
}

#[test]
fn matmuls_hold_at_a_models_shapes() {
    let shape = |outputs, fusion| MatmulShape { outputs, inputs: 576, fusion, dtype: Dtype::Bf16 };
    let shapes = [shape(960, Fusion::Stacked), shape(3072, Fusion::Gated)];
    holds_on_each_cpu(|cpus, _| check_matmuls(cpus, &shapes, &[1, if is_quick() { 9 } else { 50 }]));
}

#[test]
fn matmuls_hold_where_each_thread_has_blocks_of_rows_to_itself() {
    let shapes = [Fusion::Stacked, Fusion::Gated].map(|fusion| MatmulShape {
        outputs: 150,
        inputs: 70,
        fusion,
        dtype: Dtype::Bf16,
    });
    holds_on_each_cpu(|cpus, _| check_matmuls(cpus, &shapes, &[289, 401]));
}
