//! Builds llguidance's parser from our rules, and words its refusals.

use llguidance::api::TopLevelGrammar;
use llguidance::earley::Parser;
use llguidance::toktrie::{Recognizer, TokEnv, TokTrie};
use llguidance::{CancellationHandle, Matcher, ParserFactory, TokenParser};
use penstock_protocol::{Mask, Token};

use super::embedded::{Expanded, expand};

/// The compiler recurses as deep as a schema's references go.
pub(super) const STACK_BYTES: usize = 256 << 20;
/// This many of the bytes that must begin an output are checked against the vocabulary.
const CHECKED_BYTES: usize = 64;

/// What a lexer's state takes beyond what the lexer counts itself.
const STATE_BYTES: usize = 400;

/// A grammar at the start of an output.
pub(crate) struct Compiled {
    pub(super) parser: TokenParser,
    /// It is the dearest of the masks, and is the same for every output.
    pub(super) first_mask: Mask,
    /// About the memory of its lexer, which each matcher copies.
    pub(crate) bytes: usize,
}

/// `slices` are the regexes whose tokens llguidance finds ahead of time.
pub(super) fn factory(tokens: &TokEnv, slices: &[String]) -> Result<ParserFactory, String> {
    let mut factory = ParserFactory::new(tokens, Default::default(), slices).map_err(|error| error.to_string())?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // An object with many optional properties, in each option of a union, needs more than the default.
    limits.max_items_in_row = 20_000;
    Ok(factory)
}

/// Translates `rules` to grammars that llguidance takes, and returns those with their parser. Nothing can stop it.
pub(super) fn translate(factory: &ParserFactory, rules: &str) -> Result<(Expanded, TokenParser), String> {
    let attempt = |checks_schemas| {
        let expanded = expand(rules, checks_schemas).map_err(|cause| refusal(&cause, false))?;
        Ok::<_, String>((parser(factory, expanded.grammar.clone(), expanded.has_lark), expanded))
    };
    // Most schemas are taken as they are, so each is checked by itself only once the whole has been refused.
    let (parser, expanded) = match attempt(false)? {
        (Err(_), Expanded { has_unchecked: true, .. }) => attempt(true)?,
        first => first,
    };
    Ok((expanded, parser?))
}

pub(super) fn parser(factory: &ParserFactory, grammar: TopLevelGrammar, has_lark: bool) -> Result<TokenParser, String> {
    factory.create_parser(grammar).map_err(|error| refusal(&error.to_string(), has_lark))
}

/// Checks that the model can begin an output, and computes the first mask. `watch` gets what stops that.
pub(super) fn start(
    parser: TokenParser,
    has_lark: bool,
    watch: impl FnOnce(CancellationHandle),
) -> Result<Compiled, String> {
    let mut own = parser.clone();
    let cancellation = own.enable_cancellation();
    watch(cancellation);
    // A plain clone shares its lexer, so the original is left with all that this mask has worked out.
    let mask = Matcher::new(Ok(own)).compute_mask_or_eos();
    let trie = parser.token_env.tok_trie();
    let is_writable = |byte: u8| {
        (0..trie.vocab_size() as Token).any(|it| !trie.is_special_token(it) && trie.token(it).contains(&byte))
    };
    let cause = mask.as_ref().err().map(ToString::to_string);
    // T5's vocabulary has no braces, for one.
    if cause.as_ref().is_none_or(|cause| cause.starts_with("NoExtensionBias"))
        && let Some(byte) = forced_beginning(&parser).find(|&byte| !is_writable(byte))
    {
        return Err(format!("needs `{}`, which no token of this model can write", byte.escape_ascii()));
    }
    match mask {
        Ok(mask) => Ok(Compiled { first_mask: mask.as_slice().into(), bytes: memory_of(&parser.parser), parser }),
        Err(error) => Err(refusal(&error.to_string(), has_lark)),
    }
}

/// About the memory of a parser's lexer, which grows with each new state that a mask passes through.
pub(super) fn memory_of(parser: &Parser) -> usize {
    let lexer = parser.lexer_stats();
    lexer.num_bytes + STATE_BYTES * lexer.num_states
}

/// The bytes that must begin an output. llguidance could list them, but would go on to the end of `a{999999999}`.
fn forced_beginning(parser: &TokenParser) -> impl Iterator<Item = u8> + use<> {
    let mut parser = parser.parser.deep_clone();
    let next = move || {
        let byte = parser.with_recognizer(|recognizer| {
            recognizer.trie_started("forced_beginning");
            let mut possible =
                (0..=u8::MAX).filter(|&byte| recognizer.try_push_byte(byte).then(|| recognizer.pop_bytes(1)).is_some());
            let only = possible.next().filter(|_| possible.next().is_none());
            recognizer.trie_finished();
            only
        });
        let byte = byte.filter(|&byte| byte != TokTrie::SPECIAL_TOKEN_MARKER && !parser.is_accepting())?;
        parser.apply_token(&[byte], 0).ok().map(|_| byte)
    };
    std::iter::from_fn(next).take(CHECKED_BYTES)
}

fn refusal(error: &str, keeps_position: bool) -> String {
    format!("cannot be compiled: {}", own_words(error, keeps_position))
}

/// Removes from an error the text of the rules. Its position in them goes too, unless the user wrote them.
fn own_words(error: &str, keeps_position: bool) -> String {
    // Its account of a panic is a backtrace.
    if error.starts_with("panic") {
        return "some part of it is not valid".into();
    }
    // It would advise an option that a request cannot set.
    if error.contains("coerce_one_of") {
        return "the options of a `oneOf` may overlap; use `anyOf`".into();
    }
    if error.starts_with("NoExtensionBias") {
        return "it allows no output".into();
    }
    let quotes_rules = |line: &&str| line.split_once(" | ").is_some_and(|(number, _)| number.parse::<u32>().is_ok());
    let error = error.lines().map(str::trim).take_while(|line| !quotes_rules(line)).collect::<Vec<_>>().join(" ");
    let error = error.replace(" <non-verbose/>", "");
    let located = error.strip_prefix("at ").unwrap_or(&error).split_once("): ");
    match located.and_then(|(position, cause)| Some((position.split_once('(')?.0.parse::<u32>().ok()?, cause))) {
        Some((line, cause)) if keeps_position => format!("line {line}: {cause}"),
        Some((_, cause)) => cause.to_owned(),
        None => error,
    }
}
