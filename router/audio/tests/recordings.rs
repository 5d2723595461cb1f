//! Recordings as programs really write them, whole and damaged. `samples/make` makes those that are compressed.

use std::f64::consts::TAU;

use penstock_audio::{AudioError, Survey, WindowShape, Windows};

const SHAPE: WindowShape = WindowShape { mel_bins: 80, frames: 100 };
/// The mel bins of the two tones.
const TONES: [usize; 2] = [12, 44];
/// How the `AudioSpecificConfig` of `tones.m4a` starts.
const AAC_CONFIG: &[u8; 4] = b"\x12\x10\x56\xe5";

fn sample(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/samples/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn read(bytes: Vec<u8>) -> Result<Windows, AudioError> {
    let mut survey = Survey::new(bytes.into(), SHAPE, Some(3600.0))?;
    while survey.advance()? {}
    survey.finish()
}

/// 16-bit samples, with the low tone until `switch` seconds and then the high one. Only the last channel has them.
fn wav(rate: u32, channels: u16, seconds: f64, switch: f64) -> Vec<u8> {
    let frame = |at: usize| {
        let time = at as f64 / f64::from(rate);
        let value = 13_000.0 * (TAU * time * if time < switch { 500.0 } else { 2000.0 }).sin();
        std::iter::repeat_n(0, usize::from(channels) - 1).chain([value as i16]).flat_map(i16::to_le_bytes)
    };
    let data = Vec::from_iter((0..(seconds * f64::from(rate)).round() as usize).flat_map(frame));
    let (size, block) = (data.len() as u32, 2 * u32::from(channels));
    let format = [16, 1 | u32::from(channels) << 16, rate, rate * block, block | 16 << 16].map(u32::to_le_bytes);
    let whole = (size + 36).to_le_bytes();
    [b"RIFF", &whole[..], b"WAVEfmt ", format.as_flattened(), b"data", &size.to_le_bytes(), &data].concat()
}

/// The first frame of a window in which the high tone has taken over.
fn switch_in(features: &[f32]) -> usize {
    let loudest = |frame: &[f32]| (0..frame.len()).max_by(|&a, &b| frame[a].total_cmp(&frame[b])).unwrap();
    let frames = Vec::from_iter(features.chunks(SHAPE.mel_bins).map(loudest));
    assert!(frames[20].abs_diff(TONES[0]) <= 1 && frames[60].abs_diff(TONES[1]) <= 1, "{frames:?}");
    (20..).find(|&frame| frames[frame] > 30).unwrap()
}

#[track_caller]
fn assert_tones(what: &str, bytes: Vec<u8>, delay: usize) {
    let mut windows = read(bytes).unwrap_or_else(|error| panic!("{what} {error}"));
    assert!((windows.seconds - 0.8).abs() <= 0.02 * (1 + delay) as f64, "{what}: {}", windows.seconds);
    let switch = switch_in(&windows.at(0).unwrap());
    assert!((40..=41 + delay).contains(&switch), "{what}: {switch}");
}

#[test]
fn every_format_gives_the_same_tones_at_the_same_time() {
    for name in ["tones.flac", "tones.ogg", "tones.opus", "surround.opus", "live.webm", "tones.m4a", "tones.mp3"] {
        assert_tones(name, sample(name), 0);
    }
    // These do not say what their encoder's delay is.
    ["tones.aac", "fragmented.m4a", "fragmented-opus.mp4"]
        .into_iter()
        .for_each(|name| assert_tones(name, sample(name), 3));
    for (rate, channels) in [(8000, 1), (8000, 26), (16_000, 2), (22_050, 1), (44_101, 3), (192_000, 8)] {
        assert_tones(&format!("{rate} Hz"), wav(rate, channels, 0.8, 0.4), 0);
    }
}

#[test]
fn a_stream_whose_sizes_were_unknown_is_read_to_its_end() {
    for sizes in [[0, 0], [36, 0], [0x7fff_f024, 0x7fff_f000], [u32::MAX; 2]] {
        let mut bytes = wav(16_000, 1, 0.8, 0.4);
        bytes[4..8].copy_from_slice(&sizes[0].to_le_bytes());
        bytes[40..44].copy_from_slice(&sizes[1].to_le_bytes());
        assert_tones(&format!("{sizes:x?}"), bytes, 0);
    }
    // MediaRecorder leaves out the size of each cluster too, and may be stopped within a block.
    let mut webm = sample("live.webm");
    let clusters = Vec::from_iter((0..webm.len()).filter(|&at| webm[at..].starts_with(b"\x1f\x43\xb6\x75")));
    assert!(clusters.len() > 1);
    for size in clusters.into_iter().rev().map(|at| at + 4) {
        webm.splice(size..=size + webm[size].leading_zeros() as usize, *b"\x01\xff\xff\xff\xff\xff\xff\xff");
    }
    assert_tones("unsized clusters", webm.clone(), 0);
    assert!(read(webm[..webm.len() - 200].into()).unwrap().seconds > 0.6);
}

#[test]
fn a_recorder_may_write_its_wav_in_any_way() {
    let chunk =
        |name: &[u8], body: &[u8]| [name, &(body.len() as u32).to_le_bytes(), body, &[0][..body.len() % 2]].concat();
    let riff = |chunks: &[&[u8]]| chunk(b"RIFF", &[b"WAVE", &chunks.concat()[..]].concat());
    let plain = wav(16_000, 2, 0.8, 0.4);
    let (format, data, samples) = (&plain[12..36], &plain[36..], &plain[44..]);
    let (junk, noise) = (chunk(b"JUNK", &[0; 28]), chunk(b"iXML", &[0x7f; 9001]));
    let unpadded_list = chunk(b"LIST", b"INFOINAM\x03\0\0\0ab\0ISFT\x01\0\0\0\0");
    let all_speakers = b"\x16\0\x10\0\0\0\0\x80\x01\0\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71";
    let extensible = chunk(b"fmt ", &[b"\xfe\xff", &format[10..], all_speakers].concat());
    let wide = |name: &[u8], size: usize| {
        let sizes = chunk(b"ds64", [0, size as u64, 0, 0].map(u64::to_le_bytes).as_flattened());
        [name, b"\xff\xff\xff\xffWAVE", &sizes, format, b"data\xff\xff\xff\xff", samples].concat()
    };
    let mp3 = [chunk(b"fmt ", &[b"\x55\0", &format[10..]].concat()), chunk(b"data", &sample("tones.mp3"))];
    for (what, bytes) in [
        ("chunks of its own", riff(&[&junk, &chunk(b"bext", &[1; 603]), format, &unpadded_list, data, &noise])),
        ("the format last", riff(&[data, format])),
        ("a long format", riff(&[&chunk(b"fmt ", &[&format[8..], b"\x02\0\0\0"].concat()), data])),
        ("extensible", riff(&[&extensible, &chunk(b"fact", &[0; 8]), data])),
        ("a whole size that is too small", [b"RIFF", &data[4..8], &plain[8..]].concat()),
        ("RF64", [wide(b"RF64", samples.len()), noise.clone()].concat()),
        ("BW64 from a pipe", wide(b"BW64", 0)),
        ("MP3", riff(&[&mp3[0], &mp3[1]])),
    ] {
        assert_tones(what, bytes, 0);
    }
    for size in [3 * samples.len(), 5 << 30] {
        assert!(read(wide(b"RF64", size)).is_err_and(|error| error.to_string().contains("cut short")));
    }
}

#[test]
fn tags_are_not_heard_wherever_they_stand() {
    // This cover art has all that a frame has.
    let art = sample("narrow.mp3");
    let size = [21, 14, 7, 0].map(|shift| (art.len() >> shift) as u8 & 0x7f);
    let id3v2 = [b"ID3\x03\0\0", &size[..], &art].concat();
    let ape_mark = |flags: u32| {
        [b"APETAGEX", [2000, art.len() as u32 + 32, 1, flags, 0, 0].map(u32::to_le_bytes).as_flattened()].concat()
    };
    let ape = [ape_mark(0xa000_0000), art.clone(), ape_mark(0x8000_0000)].concat();
    let id3v1 = [&b"TAG"[..], &[b' '; 125]].concat();
    let seconds = |parts: &[&[u8]]| read(parts.concat()).unwrap().seconds;
    for file in ["tones.mp3", "tones.aac"].map(sample) {
        assert_eq!(seconds(&[&id3v2, &id3v2, &file, &ape, &id3v1]), seconds(&[&file]));
        assert_eq!(seconds(&[&id3v2, &[0; 64], &file, &id3v2, &file]), seconds(&[&file, &file]));
        assert_eq!(seconds(&[&file, &id3v1, &id3v2, &file, &id3v2]), seconds(&[&file, &file]));
    }
    assert_eq!(seconds(&[&id3v2, &sample("tones.flac"), &id3v1]), 0.8);
}

fn place(bytes: &[u8], text: &[u8]) -> usize {
    bytes.windows(text.len()).rposition(|it| it == text).unwrap()
}

/// Appends `more` to the last of some MP4 boxes, each of which is within the one before.
fn append(bytes: &mut Vec<u8>, boxes: &[&[u8; 4]], more: &[u8]) {
    let mut end = 0;
    for start in Vec::from_iter(boxes.iter().map(|name| place(bytes, *name) - 4)) {
        let size = u32::from_be_bytes(*bytes[start..].first_chunk().unwrap());
        bytes[start..start + 4].copy_from_slice(&(size + more.len() as u32).to_be_bytes());
        end = start + size as usize;
    }
    bytes.splice(end..end, more.iter().copied());
}

#[test]
fn an_mp4_file_is_heard_as_it_is_played() {
    assert_tones("trimmed.mov", sample("trimmed.mov"), 0);
    assert!(["tones.m4a", "tones.mp3"].iter().all(|name| read(sample(name)).unwrap().seconds == 0.8));

    // Each edit has its length in milliseconds, and its first sample after the encoder's delay.
    let edited = |edits: [(u32, u32); 2]| {
        let [first, second] = edits.map(|(length, start)| [length, 1024 + start, 1 << 16].map(u32::to_be_bytes));
        let mut bytes = sample("tones.m4a");
        let count = place(&bytes, b"elst") + 8;
        bytes.splice(count..count + 16, [&2_u32.to_be_bytes(), first.as_flattened()].concat());
        append(&mut bytes, &[b"moov", b"trak", b"edts", b"elst"], second.as_flattened());
        read(bytes)
    };
    let mut windows = edited([(250, 0), (380, 17_640)]).unwrap();
    assert_eq!(windows.seconds, 0.63);
    assert!((25..=26).contains(&switch_in(&windows.at(0).unwrap())));
    assert!(edited([(250, 17_640), (250, 0)]).is_err_and(|error| error.to_string().contains("edit list")));

    // Apple's encoders write no edit list, and a tag in its place.
    let boxed = |name: &[u8], body: &[u8]| [&(body.len() as u32 + 8).to_be_bytes(), name, body].concat();
    let (mut bytes, delay) = (sample("tones.m4a"), b"\0\0\0\x01\0\0\0\0 00000000 00000400 00000000");
    let list = place(&bytes, b"edts");
    bytes[list..list + 4].copy_from_slice(b"free");
    let untrimmed = read(bytes.clone()).unwrap().seconds;
    let tag = [boxed(b"mean", b"\0\0\0\0com.apple.iTunes"), boxed(b"name", b"\0\0\0\0iTunSMPB"), boxed(b"data", delay)];
    append(&mut bytes, &[b"moov", b"udta", b"meta", b"ilst"], &boxed(b"----", &tag.concat()));
    assert!((untrimmed - read(bytes).unwrap().seconds - 1024.0 / 44_100.0).abs() < 1e-4);
}

/// `tones.m4a`, with other bytes in the place of some `old` ones.
fn m4a_with<const LEN: usize>(old: &[u8; LEN], new: &[u8; LEN]) -> Vec<u8> {
    let mut bytes = sample("tones.m4a");
    let start = place(&bytes, old);
    bytes[start..start + LEN].copy_from_slice(new);
    bytes
}

#[test]
fn he_aac_is_heard_by_its_core() {
    assert_tones("version 1", m4a_with(AAC_CONFIG, b"\x2a\x10\x88\0"), 0);
    assert_tones("version 2", m4a_with(AAC_CONFIG, b"\xea\x10\x88\0"), 0);
}

#[test]
fn a_few_bad_frames_of_mp3_are_silence() {
    // Each frame has 72 bytes, and the spoilt ones claim more values than a frame can have.
    let spoilt = |copies: usize| {
        let mut bytes = sample("narrow.mp3");
        let frame = bytes.len() - 2 * 72;
        bytes[frame + 6..frame + 9].fill(0xff);
        read(bytes.repeat(copies)).map(|windows| windows.seconds)
    };
    assert_eq!(spoilt(20).unwrap(), read(sample("narrow.mp3").repeat(20)).unwrap().seconds);
    assert!(matches!(spoilt(21), Err(AudioError::Damaged { .. })));
    let mut late_start = sample("narrow.mp3").split_off(sample("narrow.mp3").len() - 8 * 72);
    late_start[6..9].fill(0xff);
    assert_eq!(read(late_start).unwrap().seconds, 0.288);
}

#[test]
fn a_recording_past_the_limit_is_refused_after_one_window() {
    let two_steps = |bytes: Vec<u8>, most| {
        let mut survey = Survey::new(bytes.into(), WindowShape { frames: 5, ..SHAPE }, Some(most))?;
        survey.advance().and_then(|_| survey.advance())
    };
    for bytes in [wav(8000, 1, 8.0, 1.0), sample("tones.opus").repeat(10), sample("tones.aac").repeat(10)] {
        assert!(two_steps(bytes.clone(), 8.0).is_ok());
        assert!(matches!(two_steps(bytes, 7.0), Err(AudioError::TooLong(7.0))));
    }
    assert!(two_steps([sample("narrow.mp3"), sample("tones.mp3").repeat(7)].concat(), 8.0).is_ok());
    // Its packets have times, and no lengths.
    assert!(matches!(two_steps(sample("live.webm"), 0.1), Err(AudioError::TooLong(_))));
}

#[test]
fn an_index_of_endless_empty_packets_is_damage() {
    // The run's flags leave out every packet's own size and length, and the fragment's defaults for them become zero.
    let mut bytes = sample("fragmented-opus.mp4");
    let (defaults, run) = (place(&bytes, b"tfhd"), place(&bytes, b"trun"));
    bytes[defaults + 12..defaults + 20].fill(0);
    bytes[run + 4..run + 12].copy_from_slice(b"\0\0\0\x01\xff\xff\xff\xff");
    assert!(read(bytes).is_err_and(|error| error.to_string().contains("more packets than it has bytes")));
}

#[test]
fn files_that_were_joined_lose_nothing() {
    for names in [["tones.opus"; 2], ["tones.ogg", "surround.opus"], ["tones.mp3"; 2], ["tones.mp3", "narrow.mp3"]] {
        let seconds = read(names.map(sample).concat()).unwrap().seconds;
        assert!((1.59..2.0).contains(&seconds), "{names:?}: {seconds}");
    }
}

#[test]
fn a_late_window_has_not_drifted_and_the_last_is_filled_with_zeros() {
    let mut windows = read(wav(44_100, 1, 60.0, 59.6)).unwrap();
    assert_eq!((windows.seconds, windows.len), (60.0, 6000));
    (0..5920).step_by(74).for_each(|start| drop(windows.at(start).unwrap()));
    let last = windows.at(5920).unwrap();
    assert!((40..=41).contains(&switch_in(&last)));
    assert!(last[80 * 80..].iter().all(|&value| value == 0.0) && last[79 * 80] != 0.0);
}

#[test]
fn broken_audio_is_refused_with_its_cause() {
    let whole = wav(16_000, 1, 2.0, 1.0);
    let mut no_rate = whole.clone();
    no_rate[24..28].copy_from_slice(&7_u32.to_le_bytes());
    for (bytes, cause) in [
        (Vec::new(), "is empty"),
        (b"<html>Not found</html>".repeat(9), "not audio in a known format"),
        (whole[..30].into(), "header"),
        (whole[..whole.len() / 2].into(), "of the 2.0 seconds"),
        (wav(16_000, 1, 0.0, 0.0), "no samples"),
        (no_rate, "7 Hz"),
        (sample("tones.m4a")[..2000].into(), "header"),
        (m4a_with(AAC_CONFIG, b"\x12\x30\0\0"), "AAC with 6 channels"),
        (m4a_with(AAC_CONFIG, b"\xf9\x48\x24\x21"), "xHE-AAC"),
        (m4a_with(b"mp4a", b"samr"), "the codec `samr`"),
        (b"RIFF\0\0\0\0AVI LIST".repeat(9), "not audio in a known format"),
    ] {
        let error = read(bytes).err().map(|error| error.to_string());
        assert!(error.as_ref().is_some_and(|error| error.contains(cause)), "{cause}: {error:?}");
    }
}

#[test]
fn damage_anywhere_gives_an_error_or_finite_features() {
    let (mut state, mut refused) = (1_usize, 0);
    let mut random = |below: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) % below
    };
    for name in [
        "tones.flac",
        "tones.mp3",
        "tones.m4a",
        "tones.ogg",
        "tones.opus",
        "live.webm",
        "fragmented.m4a",
        "trimmed.mov",
    ] {
        for _ in 0..40 {
            let mut bytes = sample(name);
            let len = bytes.len();
            (0..4).for_each(|_| bytes[random(len)] = random(256) as u8);
            match read(bytes).and_then(|mut windows| windows.at(0)) {
                Ok(features) => assert!(features.iter().all(|value| value.is_finite()), "{name}"),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 0);
}
