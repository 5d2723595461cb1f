use std::os::unix::fs::FileExt;
use std::path::Path;

use super::*;

fn sample() -> Writer {
    let mut file = Writer::default();
    file.set("eps", 1e-5f32).set("name", "é").set("on", true).set("size", 7).set("below", -2);
    file.set("tokens", Strings::from_iter([&b"a"[..], b"", b"\xff"])).set("types", vec![1i64, -1]);
    file.floats("a", &[1, 3], &[1.0, 2.0, 3.0]).tensor("b", &[2, 32], TensorType::Q8_0, vec![9; 68]);
    file
}

fn open(bytes: &[u8]) -> Result<Gguf, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Gguf::open(file.path()).map_err(|error| error.cause)
}

#[test]
fn values_and_tensors_read_back_at_any_alignment() {
    for alignment in [1, 32, 4096] {
        let Gguf { metadata, tensors } = open(&sample().set("general.alignment", alignment).bytes()).unwrap();
        assert_eq!(metadata.require::<f64>("eps").unwrap(), 1e-5);
        assert_eq!(metadata.require::<&str>("name").unwrap(), "é");
        assert_eq!(metadata.require::<&[i64]>("types").unwrap(), [1, -1]);
        assert_eq!(Vec::from_iter(metadata.require::<&Strings>("tokens").unwrap().iter()), [&b"a"[..], b"", b"\xff"]);
        assert_eq!(metadata.get::<bool>("absent").unwrap(), None);
        assert!(metadata.get::<usize>("below").unwrap_err().cause.contains("sets `below` to -2: it must be"));
        let (b, mut bytes) = (&tensors["b"], [0; 68]);
        b.file.read_exact_at(&mut bytes, b.offset).unwrap();
        assert_eq!((&b.shape[..], b.kind, bytes), (&[2, 32][..], TensorType::Q8_0, [9; 68]));
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_called_so() {
    let bytes = sample().bytes();
    for len in 0..bytes.len() {
        assert!(open(&bytes[..len]).unwrap_err().contains(&format!("is cut short: it has {len} bytes")), "{len}");
    }
}

#[test]
fn a_download_can_tell_whether_it_has_the_whole_header() {
    let (bytes, file) = (sample().bytes(), tempfile::NamedTempFile::new().unwrap());
    let needed = |fetched: usize, size: usize| {
        std::fs::write(&file, [&bytes[..fetched], &vec![0; size - fetched]].concat()).unwrap();
        header_bytes(file.path()).unwrap() as usize
    };
    let header = needed(bytes.len(), bytes.len());
    assert_eq!(header.next_multiple_of(32) + 32 + 68, bytes.len());
    assert!((4..header).all(|fetched| needed(fetched, fetched).min(needed(fetched, bytes.len())) > fetched));
}

#[test]
fn a_wrong_header_is_refused_by_name() {
    let bytes = sample().bytes();
    let after = |text: &[u8]| bytes.windows(text.len()).position(|it| it == text).unwrap() + text.len();
    let (tokens, b, huge) = (after(b"tokens"), after(b"\x01\0\0\0\0\0\0\0b"), &(1u64 << 60).to_le_bytes()[..]);
    let cases: [(usize, &[u8], &str); 15] = [
        (0, b"tjgg", "the GGML format"),
        (0, b"version https://git-lfs", "Git LFS pointer"),
        (0, b"<htm", "not a GGUF file: it starts with \"<htm"),
        (4, &[0, 0, 0, 3], "big-endian"),
        (4, &[1], "version 1"),
        (8, huge, "claims 1152921504606846976 tensors"),
        (16, huge, "claims 1152921504606846976 keys"),
        (tokens, &[77], "`tokens` has a value of the unknown type 77"),
        (tokens + 8, huge, "`tokens` claims 1152921504606846976 strings"),
        (tokens + 16, huge, "`tokens` claims 1152921504606846976 bytes"),
        (b + 4, &[33], "`b` has rows of 33 values"),
        (b + 12, huge, "`b` claims the shape [1152921504606846976, 32]"),
        (b + 20, &[99], "`b` has the unknown type 99"),
        (b + 20, &[31], "`b` has the retired type Q4_0_4_4"),
        (b + 24, &[0], "`b` claims the offset 0"),
    ];
    for (at, wrong, expected) in cases {
        let mut bytes = bytes.clone();
        bytes[at..][..wrong.len()].copy_from_slice(wrong);
        let cause = open(&bytes).unwrap_err();
        assert!(cause.contains(expected), "{cause}");
    }
}

#[test]
fn a_split_model_opens_from_any_of_its_files_if_all_are_there() {
    let folder = tempfile::tempdir().unwrap();
    let files = split_files(&folder.path().join("m-Q8_0-00002-of-00002.gguf"));
    let part = |mut file: Writer, number: usize| {
        file.set("split.no", number).set("split.count", 2).set("split.tensors.count", 3).bytes()
    };
    let refusal = |file: &Path| Gguf::open(file).unwrap_err().cause;
    std::fs::write(&files[0], part(sample(), 0)).unwrap();
    assert!(refusal(&files[0]).contains("m-Q8_0-00002-of-00002.gguf is missing"));
    std::fs::write(&files[1], part(Writer::default(), 0)).unwrap();
    assert!(refusal(&files[0]).contains("sets `split.no` to 0, and by its name that is 1"));
    std::fs::write(&files[1], part(Writer::default(), 1)).unwrap();
    assert!(refusal(&files[0]).contains("its 2 files hold 2"));
    std::fs::write(&files[1], part(Writer::default().floats("c", &[1], &[0.0]).clone(), 1)).unwrap();
    for file in &files {
        let model = Gguf::open(file).unwrap();
        assert_eq!((model.tensors.len(), model.metadata.require::<u32>("size").unwrap()), (3, 7));
    }
    assert!(open(&part(sample(), 0)).unwrap_err().contains("is not named like NAME-00001-of-00002.gguf"));
    assert_eq!(split_files(Path::new("best-1-of-2.gguf")), [Path::new("best-1-of-2.gguf")]);
}
