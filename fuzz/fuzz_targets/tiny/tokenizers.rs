//! `tokenizer.json` files whose first 256 tokens are the bytes, and whose next 8 are longer.

use serde_json::{Map, Value, json};

/// Like GPT-2's, with tokens that begin or end inside a character.
pub fn byte_level() -> Value {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let moved = |byte: u8| char::from_u32(0x100 + (0..byte).filter(|it| !is_printable(it)).count() as u32);
    let letter = |&byte: &u8| if is_printable(&byte) { byte.into() } else { moved(byte).expect("a letter") };
    let longer: [&[u8]; 8] =
        [b" a", b" \xf0", b"\x9f\x90", b"\xa7\xe6", b"\xa9 ", b"\xef\xbf\xbd", b"<tool_call>", b"<think>"];
    let bytes = (0..=u8::MAX).map(|byte| vec![byte]).chain(longer.map(<[u8]>::to_vec));
    let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    json!({"pre_tokenizer": level, "decoder": level, "model": model(bytes.map(|it| it.iter().map(letter).collect()))})
}

/// Like Llama 2's: it strips a leading space, and spells unknown characters in bytes.
#[allow(dead_code, reason = "one of the two targets that share this file needs it")]
pub fn sentence_piece() -> Value {
    let longer = ["▁", "▁▁", "a", "▁a", "é", "▁日", "🐧", "ab"].map(String::from);
    let spaces = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let decoders = [spaces, json!({"type": "ByteFallback"}), json!({"type": "Fuse"}), strip];
    let model = model((0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>")).chain(longer));
    json!({"decoder": {"type": "Sequence", "decoders": decoders}, "model": model})
}

fn model(tokens: impl Iterator<Item = String>) -> Value {
    let vocab: Map<_, _> = tokens.zip(0..).map(|(text, id)| (text, json!(id))).collect();
    json!({"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true})
}
