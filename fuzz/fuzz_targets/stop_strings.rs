//! Decodes tokens one at a time under stop strings, and holds the result against decoding them at once.

#![no_main]

mod tiny {
    pub mod tokenizers;
}

use std::sync::LazyLock;

use penstock_router::probes::decode_in_turn;
use penstock_tokenizer::Tokenizer;

use self::tiny::tokenizers::{byte_level, sentence_piece};

const INCOMPLETE: char = char::REPLACEMENT_CHARACTER;

static TOKENIZERS: LazyLock<[Tokenizer; 2]> = LazyLock::new(|| {
    [byte_level(), sentence_piece()].map(|file| {
        let folder = tempfile::tempdir().expect("a temporary folder");
        std::fs::write(folder.path().join("tokenizer.json"), file.to_string()).expect("room for a file");
        Tokenizer::load(folder.path(), &Default::default()).expect("it loads")
    })
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // A byte of options, then lines: the output, the prompt, and the stop strings.
    let Some((&options, rest)) = input.split_first() else { return };
    let (is_byte_level, keep_stop, mut lines) = (options & 1 == 0, options & 2 == 0, rest.split(|&byte| byte == b'\n'));
    let tokenizer = &TOKENIZERS[usize::from(!is_byte_level)];
    // A token is its byte, but for the control characters, which stand for the longer tokens.
    let tokens = |line: &[u8]| line.iter().map(|&byte| u32::from(byte) + if byte < 8 { 256 } else { 0 }).collect();
    let [output, prompt]: [Vec<u32>; 2] = [(); 2].map(|()| tokens(lines.next().unwrap_or_default()));
    let stops: Vec<String> = lines.filter(|it| !it.is_empty()).map(|it| String::from_utf8_lossy(it).into()).collect();

    let (whole, _) = decode_in_turn(tokenizer, &prompt, &output, &[], keep_stop);
    let (before, all) =
        (tokenizer.decode(&prompt).unwrap(), tokenizer.decode(&[&prompt[..], &output].concat()).unwrap());
    // With byte fallback, one bad byte spoils the good ones before it, which a stream has given out already.
    if !before.contains(INCOMPLETE) && (is_byte_level || !all.contains(INCOMPLETE)) {
        assert_eq!(before + &whole, all);
    }

    let first = stops.iter().filter_map(|stop| whole.find(stop).map(|start| (start + stop.len(), start))).min();
    let expected = first.map_or((whole.clone(), None), |(end, start)| {
        (whole[..if keep_stop { end } else { start }].to_owned(), Some(whole[start..end].to_owned()))
    });
    assert_eq!(decode_in_turn(tokenizer, &prompt, &output, &stops, keep_stop), expected);
});
