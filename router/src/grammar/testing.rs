//! Tries texts against a grammar, with a vocabulary of single bytes.

use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};

pub(super) fn compile(rule: &str) -> Result<Matcher, String> {
    let factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
    let compiled = super::compiler::compile(&factory, &format!("start: {rule}"), None, drop)?;
    Ok(Matcher::new(Ok(compiled.parser)))
}

/// Asserts that an output can be each of `allowed`, and none of `forbidden`.
#[track_caller]
pub(super) fn check(rule: &str, allowed: &[&str], forbidden: &[&str]) {
    let matcher = compile(rule).unwrap_or_else(|cause| panic!("{rule} {cause}"));
    let accepts = |text: &str| {
        let mut matcher = matcher.deep_clone();
        text.bytes().all(|byte| matcher.consume_token(byte.into()).is_ok()) && matcher.is_accepting().unwrap()
    };
    allowed.iter().for_each(|text| assert!(accepts(text), "{rule} forbids {text:?}"));
    forbidden.iter().for_each(|text| assert!(!accepts(text), "{rule} allows {text:?}"));
}

#[track_caller]
pub(super) fn assert_refused(rule: &str, words: &str) {
    let cause = compile(rule).err().unwrap_or_else(|| panic!("{rule} was accepted"));
    assert!(cause.contains(words), "{rule} {cause}");
}
