//! SentencePiece's compiled normalization rules: a double-array trie over UTF-8, then the replacements that it finds.

pub(crate) struct Charsmap {
    units: Vec<Unit>,
    /// Each replacement ends with a NUL.
    replacements: String,
}

/// A node of the trie, or the value of the node that it follows.
#[derive(Clone, Copy)]
struct Unit(u32);

impl Unit {
    const IS_VALUE: u32 = 1 << 31;

    /// The byte that leads here. A value has none.
    fn label(self) -> Option<u8> {
        (self.0 & Self::IS_VALUE == 0).then_some(self.0 as u8)
    }

    fn ends_a_rule(self) -> bool {
        self.0 & 1 << 8 != 0
    }

    /// XORed with the node's index, this gives the index of its value. XORed with a byte too, it gives that of a child.
    fn offset(self) -> usize {
        (self.0 as usize >> 10) << if self.0 & 1 << 9 == 0 { 0 } else { 8 }
    }

    fn value(self) -> usize {
        (self.0 & !Self::IS_VALUE) as usize
    }
}

impl Charsmap {
    /// Proves that no search can leave the trie or the replacements, be it this one's or the `tokenizers` crate's.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, &'static str> {
        const DAMAGED: &str = "its normalizer's character map is damaged";
        let (size, rest) = bytes.split_first_chunk().ok_or(DAMAGED)?;
        let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize).ok_or(DAMAGED)?;
        let (units @ [_, ..], []) = trie.as_chunks() else { return Err(DAMAGED) };
        let units: Vec<Unit> = units.iter().map(|bytes| Unit(u32::from_le_bytes(*bytes))).collect();
        let replacements = str::from_utf8(replacements).or(Err(DAMAGED))?.to_owned();

        let mut nodes = units.iter().enumerate().filter(|(place, unit)| *place == 0 || unit.label().is_some());
        let is_sound = nodes.all(|(place, node)| {
            let base = place ^ node.offset();
            base | 0xFF < units.len() && (!node.ends_a_rule() || replacements.is_char_boundary(units[base].value()))
        });
        if is_sound { Ok(Self { units, replacements }) } else { Err(DAMAGED) }
    }

    /// Applies the longest rule at each place, as SentencePiece does. The `tokenizers` crate goes by graphemes.
    pub(crate) fn apply(&self, mut text: &str) -> String {
        let mut normalized = String::with_capacity(text.len());
        while let Some(first) = text.chars().next() {
            let (length, replacement) =
                self.longest_rule(text).unwrap_or((first.len_utf8(), &text[..first.len_utf8()]));
            normalized += replacement;
            text = &text[length..];
        }
        normalized
    }

    fn longest_rule(&self, text: &str) -> Option<(usize, &str)> {
        let (mut base, mut longest) = (self.units[0].offset(), None);
        for (byte, length) in text.bytes().take_while(|&byte| byte != 0).zip(1..) {
            let place = base ^ usize::from(byte);
            let node = self.units[place];
            if node.label() != Some(byte) {
                break;
            }
            base = place ^ node.offset();
            if node.ends_a_rule() && text.is_char_boundary(length) {
                longest = self.replacements[self.units[base].value()..].split('\0').next().map(|it| (length, it));
            }
        }
        longest
    }
}
