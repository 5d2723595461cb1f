//! Recordings as programs really write them, whole and damaged. `samples/make` makes those that are compressed.

use std::f64::consts::TAU;

use penstock_audio::{AudioError, Survey, WindowShape, Windows};

const SHAPE: WindowShape = WindowShape { mel_bins: 80, frames: 100 };
/// The mel bins of the two tones.
const TONES: [usize; 2] = [12, 44];

fn sample(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/samples/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn read_as(bytes: Vec<u8>, shape: WindowShape) -> Result<Windows, AudioError> {
    let mut survey = Survey::new(bytes.into(), shape)?;
    while survey.advance()? {}
    survey.finish()
}

fn read(bytes: Vec<u8>) -> Result<Windows, AudioError> {
    read_as(bytes, SHAPE)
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
    for name in ["tones.flac", "tones.ogg", "tones.opus", "surround.opus", "live.webm"] {
        assert_tones(name, sample(name), 0);
    }
    // Neither AAC's encoder delay nor MP3's padding is trimmed.
    ["tones.m4a", "fragmented.m4a", "tones.mp3"].into_iter().for_each(|name| assert_tones(name, sample(name), 3));
    for (rate, channels) in [(8000, 1), (16_000, 2), (22_050, 1), (44_101, 3), (192_000, 8)] {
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
fn files_that_were_joined_lose_nothing() {
    for names in [["tones.opus"; 2], ["tones.mp3"; 2], ["tones.mp3", "narrow.mp3"]] {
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
    for name in ["tones.flac", "tones.mp3", "tones.m4a", "tones.ogg", "tones.opus", "live.webm", "fragmented.m4a"] {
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
