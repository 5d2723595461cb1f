use penstock_kernels::reference::Reference;
use penstock_kernels::{Backend, Norm, NormKind, Residual};
use proptest::prelude::*;
use proptest::sample::select;
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::{assert_close, buffer, cases, for_each_cpu, random, vector};

#[derive(Clone, Copy, Debug)]
struct Shape {
    rows: usize,
    width: usize,
    kind: Option<NormKind>,
    residual: Residual,
    with_delta: bool,
    with_bias: bool,
    seed: u64,
}

/// The stream, then the output with its rows reversed.
fn add_norm<B: Backend>(
    backend: &B,
    Shape { rows, width, kind, residual, with_delta, with_bias, seed }: Shape,
) -> Vec<f32> {
    let rng = &mut StdRng::seed_from_u64(seed);
    let [mut hidden, delta, mut output, mut reversed] =
        [(); 4].map(|()| buffer(backend, &random(rng, rows * width, 9.0), width));
    let [gain, bias] = [(); 2].map(|()| vector(backend, &random(rng, width, 2.0)));
    let norm = kind.map(|kind| Norm { kind, eps: 0.01, gain, bias: with_bias.then_some(bias) });
    backend
        .step(|| backend.add_norm(&mut hidden, with_delta.then_some(&delta), norm.as_ref(), residual, &mut output))
        .unwrap();
    backend.select_rows(&output, &(0..rows as u32).rev().collect::<Vec<_>>(), &mut reversed).unwrap();
    [backend.read(&hidden).unwrap(), backend.read(&reversed).unwrap()].concat()
}

proptest! {
    #![proptest_config(cases(64))]

    #[test]
    fn norming_some_heads_is_the_references((rows, size, seed) in (1..40_usize, 1..=256_usize, any::<u64>())) {
        fn norm_heads<B: Backend>(backend: &B, rows: usize, size: usize, seed: u64) -> Vec<f32> {
            let rng = &mut StdRng::seed_from_u64(seed);
            let mut projected = buffer(backend, &random(rng, rows * 5 * size, 9.0), 5 * size);
            let norm = Norm { kind: NormKind::Rms, eps: 0.01, gain: vector(backend, &random(rng, size, 2.0)), bias: None };
            backend.step(|| backend.norm_heads(&mut projected, 1..4, &norm)).unwrap();
            backend.read(&projected).unwrap()
        }
        let expected = norm_heads(&Reference, rows, size, seed);
        for_each_cpu(|cpu, _, isa| assert_close(&norm_heads(cpu, rows, size, seed), &expected, 2e-5, isa));
    }

    #[test]
    fn adding_and_norming_is_the_references(
        (rows, width) in (1..60_usize, prop_oneof![1..40_usize, 1..900_usize]),
        kind in select(&[None, Some(NormKind::Rms), Some(NormKind::Layer)]),
        residual in select(&[Residual::Sum, Residual::Normed]),
        (with_delta, with_bias, seed) in any::<(bool, bool, u64)>(),
    ) {
        let shape = Shape { rows, width, kind, residual, with_delta, with_bias, seed };
        let expected = add_norm(&Reference, shape);
        for_each_cpu(|cpu, _, isa| assert_close(&add_norm(cpu, shape), &expected, 2e-5, isa));
    }
}
