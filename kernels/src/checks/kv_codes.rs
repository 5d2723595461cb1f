//! The cases of every kind of attention again, over an 8-bit KV cache.

use super::Case;
use super::attention::SelfAttention;
use super::cached::{Copies, CrossAttention};
use super::generator::Generator;
use super::merged::MergedAttention;
use super::sparse::SparseAttention;
use super::values::Output;
use crate::{Backend, KvCodes, Result};

#[derive(Debug)]
pub(super) enum WithKvCodes {
    Own(SelfAttention),
    Cross(CrossAttention),
    Merged(MergedAttention),
    Sparse(SparseAttention),
    Copies(Copies),
}

macro_rules! with_case {
    ($any:expr, |$case:ident| $body:expr) => {
        match $any {
            WithKvCodes::Own($case) => $body,
            WithKvCodes::Cross($case) => $body,
            WithKvCodes::Merged($case) => $body,
            WithKvCodes::Sparse($case) => $body,
            WithKvCodes::Copies($case) => $body,
        }
    };
}

/// The numbers of small and of large cases of a kind, and what makes one.
type Kind = ([usize; 2], fn(&mut Generator) -> WithKvCodes);

impl WithKvCodes {
    pub(super) const KINDS: [Kind; 6] = [
        ([9, 24], |generator| Self::Own(SelfAttention::generate(with_codes(generator)))),
        ([6, 12], |generator| Self::Own(SelfAttention::with_unusual_heads(with_codes(generator)))),
        ([1, 6], |generator| Self::Cross(CrossAttention::generate(with_codes(generator)))),
        ([1, 6], |generator| Self::Merged(MergedAttention::generate(with_codes(generator)))),
        ([3, 9], |generator| Self::Sparse(SparseAttention::generate(with_codes(generator)))),
        ([1, 6], |generator| Self::Copies(Copies::generate(with_codes(generator)))),
    ];
}

fn with_codes(generator: &mut Generator) -> &mut Generator {
    generator.kv_codes = Some(generator.one_of(&KvCodes::ALL));
    generator
}

impl Case for WithKvCodes {
    fn tolerance(&self) -> f32 {
        with_case!(self, |case| case.tolerance())
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        with_case!(self, |case| case.run(backend))
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        with_case!(self, |case| case.run_rebatched(backend))
    }
}
