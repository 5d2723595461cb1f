//! Detects the encoding of a text that has no byte-order mark and no declared charset.

use std::io::{self, BufRead, Read};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{
    Encoding, ISO_8859_2, ISO_8859_4, ISO_8859_13, UTF_8, WINDOWS_1250, WINDOWS_1252, WINDOWS_1254, WINDOWS_1257,
    WINDOWS_1258,
};

/// How much of a line is examined at a time.
const CHUNK_BYTES: u64 = 1 << 16;
/// The detector is slow, and more text than this does not change its guess.
const SAMPLE_BYTES: usize = 1 << 20;
/// The detector often takes a Western text for one of these, which differ from Windows-1252 in a few letters.
const OTHER_LATIN: [&Encoding; 7] =
    [WINDOWS_1250, WINDOWS_1254, WINDOWS_1257, WINDOWS_1258, ISO_8859_2, ISO_8859_4, ISO_8859_13];
/// English has these where those encodings have letters, but no language gets by with those letters alone.
const IN_ENGLISH: &str = "£¥±µ½ï";

#[derive(Debug, PartialEq, Eq)]
pub enum Charset {
    Clear(&'static Encoding),
    /// Some lines are UTF-8, and this one is not. Either encoding would garble a part.
    Mixed {
        line: u64,
        other: &'static Encoding,
        is_mostly_utf8: bool,
    },
    /// There is too little text to tell the two apart.
    Either([&'static Encoding; 2]),
    /// The likeliest encoding gives control characters, so the text is in one that the detector does not know.
    Unknown,
    /// It is no text, or UTF-16 without a byte-order mark.
    Binary,
}

/// Asks chardetng, and says where its guess is not to be relied on.
pub fn detect_charset(mut text: impl BufRead) -> io::Result<Charset> {
    let start = text.fill_buf()?;
    if 4 * start.iter().filter(|&&byte| byte < b'\t').count() > start.len() {
        return Ok(Charset::Binary);
    }
    let (mut sample, mut chunk) = (Vec::new(), Vec::new());
    let (mut line, mut first_non_utf8, mut all_letters, mut all_errors) = (1, None, 0, 0);
    let (mut has_utf8, mut has_asian_utf8) = (false, false);
    loop {
        let read_bytes = text.by_ref().take(CHUNK_BYTES).read_until(b'\n', &mut chunk)?;
        // A character that is cut by the end of the chunk is carried over to the next one.
        let cut = str::from_utf8(&chunk).err().filter(|error| read_bytes > 0 && error.error_len().is_none());
        let whole = &chunk[..cut.map_or(chunk.len(), |error| error.valid_up_to())];
        if !whole.is_ascii() {
            let letters = whole.utf8_chunks().flat_map(|it| it.valid().chars()).filter(|it| !it.is_ascii()).count();
            let errors = whole.utf8_chunks().filter(|it| !it.invalid().is_empty()).count();
            (all_letters, all_errors) = (all_letters + letters, all_errors + errors);
            has_utf8 |= letters > errors;
            has_asian_utf8 |= errors == 0 && whole.iter().filter(|&&byte| byte >= 0xe0).count() > 2;
            first_non_utf8 = first_non_utf8.or((errors > 0).then_some(line));
            if first_non_utf8.is_some() && sample.len() < SAMPLE_BYTES {
                sample.extend_from_slice(whole);
            }
        }
        line += u64::from(whole.ends_with(b"\n"));
        chunk.drain(..whole.len());
        if read_bytes == 0 {
            break;
        }
    }
    let Some(line) = first_non_utf8 else { return Ok(Charset::Clear(UTF_8)) };
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&sample, false);
    let guess = detector.guess(None, Utf8Detection::Deny);
    let is_mostly_utf8 = all_letters >= all_errors;
    // A short line in an encoding of two bytes to a character is often valid UTF-8 by chance.
    let is_mixed = if guess.is_single_byte() { has_utf8 } else { has_asian_utf8 || is_mostly_utf8 };
    Ok(if is_mixed { Charset::Mixed { line, other: guess, is_mostly_utf8 } } else { checked(guess, &sample) })
}

fn checked(guess: &'static Encoding, sample: &[u8]) -> Charset {
    let [own, western] = [guess, WINDOWS_1252].map(|encoding| encoding.decode_without_bom_handling(sample).0);
    let has_controls = |text: &str| text.contains(|it| ('\u{80}'..='\u{9f}').contains(&it));
    // The byte of Spanish ñ, which stands before a vowel, is that of Polish ń, which never does.
    let is_polish = |after: &str| !after.starts_with(|it| "aeiouáéíóú".contains(it));
    if has_controls(&own) {
        Charset::Unknown
    } else if guess == WINDOWS_1252 && own.contains('ñ') && own.split('ñ').skip(1).all(is_polish) {
        Charset::Either([WINDOWS_1252, WINDOWS_1250])
    } else if !OTHER_LATIN.contains(&guess) || has_controls(&western) {
        Charset::Clear(guess)
    } else if western.chars().zip(own.chars()).all(|(its, own)| its == own || IN_ENGLISH.contains(its)) {
        Charset::Clear(WINDOWS_1252)
    } else {
        Charset::Either([WINDOWS_1252, guess])
    }
}

#[cfg(test)]
mod tests {
    use encoding_rs::{EUC_KR, GBK, MACINTOSH, SHIFT_JIS, WINDOWS_1251, WINDOWS_1253};

    use super::*;

    #[test]
    fn a_sentence_tells_its_encoding() {
        for (encoding, text) in [
            (UTF_8, "Grüße, 世界"),
            (WINDOWS_1252, "Le café est très bon à côté."),
            (WINDOWS_1252, "It’s 5 €"),
            (WINDOWS_1252, "It costs £25"),
            (WINDOWS_1252, "£25"),
            (WINDOWS_1252, "A naïve idea"),
            (WINDOWS_1252, "A naïve idea for £25"),
            (WINDOWS_1252, "5 µm ± 2"),
            (WINDOWS_1252, "El niño come mañana."),
            (GBK, "今天天气很好，我们去公园散步。\n2,谢谢"),
            (EUC_KR, "치킨\n2,오늘은 날씨가 정말 좋습니다."),
            (WINDOWS_1251, "Сегодня хорошая погода, и мы идём гулять."),
            (WINDOWS_1250, "Příliš žluťoučký kůň úpěl ďábelské ódy, řekl učitel dětem ve třídě."),
            (WINDOWS_1253, "Ο καιρός είναι καλός σήμερα. Άλλη μέρα θα βρέξει."),
            (SHIFT_JIS, "この映画はとても面白かったです。"),
            (GBK, "今天天气很好，我们去公园散步。"),
            (EUC_KR, "오늘은 날씨가 정말 좋습니다."),
        ] {
            for rows in [1, 500] {
                let file = encoding.encode(&format!("id,text\n{}", format!("1,{text}\n").repeat(rows))).0.into_owned();
                assert_eq!(detect_charset(&file[..]).unwrap(), Charset::Clear(encoding), "{text}");
            }
        }
    }

    #[test]
    fn what_would_be_garbled_is_not_guessed() {
        let of = |bytes: &[u8]| detect_charset(bytes).unwrap();
        assert!(matches!(of(b"caf\xc3\xa9\nplain\ncaf\xe9\n"), Charset::Mixed { line: 3, .. }));
        assert!(matches!(of(b"caf\xc3\xa9\ncut \xc3"), Charset::Mixed { line: 2, .. }));
        let joined = [&GBK.encode(&"今天天气很好，我们去公园散步。\n".repeat(9)).0, "天气很好\n".as_bytes()].concat();
        assert!(matches!(of(&joined), Charset::Mixed { is_mostly_utf8: false, .. }));
        for text in ["Dzień dobry, proszę o pomoc.\n", "Dziękuję bardzo, to był miły dzień.\n"] {
            assert_eq!(of(&WINDOWS_1250.encode(&text.repeat(500)).0), Charset::Either([WINDOWS_1252, WINDOWS_1250]));
        }
        assert_eq!(of(&MACINTOSH.encode("Le café est très bon à côté.").0), Charset::Unknown);
        assert_eq!(of(b"Gr\x81\xe1e aus M\x81nchen, sch\x94n\n"), Charset::Unknown, "code page 850");
        assert_eq!(of(b"h\0i\0\n\0"), Charset::Binary);
        assert_eq!(of(format!("a{}", "é".repeat(70_000)).as_bytes()), Charset::Clear(UTF_8));
    }
}
