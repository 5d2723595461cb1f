//! Decoding against Pillow and the processors against transformers, as `record_images.py` wrote them down.

use std::io::Cursor;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::png::PngEncoder;
use image::metadata::Orientation;
use image::{ImageEncoder, ImageFormat, RgbImage};
use penstock_images::{FileLimits, ImageError, ImageFile, Processor, SavedProcessor, Size};
use penstock_protocol::{Image, LoadError, Normalization};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Map, Value, json};

const LIMITS: FileLimits = FileLimits { bytes: 1 << 24, pixels: 1 << 24 };

fn recorded(list: &str) -> Vec<Value> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../integration-tests/recorded/images.json");
    let mut all: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    serde_json::from_value(all[list].take()).unwrap()
}

fn bytes(base64: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(base64.as_str().unwrap()).unwrap()
}

fn object(value: &Value) -> Map<String, Value> {
    value.as_object().cloned().unwrap_or_default()
}

/// The same as `pattern` in `record_images.py`, as a PNG file.
fn pattern(width: u32, height: u32) -> Vec<u8> {
    let value = |x: u64, y: u64, channel: u64| (x * x + 7 * y + x * y / 3 + 90 * channel) as u8;
    let image = RgbImage::from_fn(width, height, |x, y| [0, 1, 2].map(|it| value(x.into(), y.into(), it)).into());
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

fn open(file: Vec<u8>) -> Result<ImageFile, ImageError> {
    ImageFile::open(Arc::new(file), LIMITS)
}

/// Reads the processor of a recorded `case` from these `files`.
fn read(case: &Value, files: &[(&str, &Value)]) -> Result<(Processor, Vec<String>), LoadError> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, json)| std::fs::write(folder.path().join(name), json.to_string()).unwrap());
    let named_token = |name: &str| case["named_tokens"][name].as_str().map(str::to_owned);
    Processor::new(&object(case), &SavedProcessor::read(folder.path())?, &object(&case["overrides"]), &named_token)
}

fn processor(case: &Value) -> Processor {
    read(case, &[("processor_config.json", &case["saved"])]).unwrap().0
}

/// The pixels as they are, through a processor that has nothing to resize.
fn decode(file: Vec<u8>) -> Result<Image, ImageError> {
    let settings = json!({"patch_size": 1, "merge_size": 1, "min_pixels": 1});
    let (config, saved) = (json!({"model_type": "qwen3_vl"}), SavedProcessor::implied(object(&settings), "a test"));
    let (processor, _) = Processor::new(&object(&config), &saved, &Map::new(), &|_| None).unwrap();
    let file = open(file)?;
    Ok(processor.layout(file.size()).cut(&file)?.remove(0))
}

#[test]
fn files_of_every_kind_are_decoded_upright_and_on_white_as_pillow_does() {
    for case in recorded("files") {
        let (name, wanted) = (case["name"].as_str().unwrap(), bytes(&case["rgb"]));
        let image = decode(bytes(&case["file"])).unwrap_or_else(|error| panic!("{name} {error}"));
        assert_eq!(json!([image.width, image.height]), case["size"], "{name}");
        let worst = image.rgb.iter().zip(wanted).map(|(got, wanted)| got.abs_diff(wanted)).max().unwrap();
        // JPEG's standard leaves the rounding to each decoder.
        assert!(worst <= if name.starts_with("JPEG") { 4 } else { 0 }, "{name} is off by {worst}");
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused_and_no_damage_panics() {
    let mut random = StdRng::seed_from_u64(0);
    for case in recorded("files") {
        let (name, file) = (case["name"].as_str().unwrap(), bytes(&case["file"]));
        if !["animated", "second"].iter().any(|later| name.contains(later)) {
            let error = decode(file[..file.len() * 3 / 4].into());
            assert!(matches!(error, Err(ImageError::Damaged { .. })), "{name}: {error:?}");
        }
        for _ in 0..100 {
            let mut damaged = file.clone();
            damaged[random.random_range(0..file.len())] = random.random();
            damaged.truncate(file.len() - random.random_range(0..2) * random.random_range(0..file.len()));
            _ = decode(damaged);
        }
    }
}

#[test]
fn other_formats_are_named() {
    for (start, name) in [
        (&b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"[..], "HEIC"),
        (b"\0\0\0\x20ftypavif\0\0\0\0", "AVIF"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0", "video"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL"),
        (b"II*\0\x08\0\0\0", "TIFF or camera raw"),
        (b"BM6\0\0\0", "BMP"),
        (b"%PDF-1.7", "PDF"),
        (b"<?xml version='1.0'?><svg/>", "SVG"),
        (b"<!DOCTYPE html><svg/>", "HTML"),
    ] {
        assert_eq!(open(start.into()).err(), Some(ImageError::OtherFormat(name)));
    }
    assert_eq!([open(vec![]).err(), open(vec![1]).err()], [Some(ImageError::Empty), Some(ImageError::Unknown)]);
}

#[test]
fn the_limits_hold_from_the_header_alone() {
    let file = Arc::new(pattern(30, 20));
    let refusal = |bytes, pixels| ImageFile::open(file.clone(), FileLimits { bytes, pixels }).err();
    assert_eq!(refusal(file.len(), 600), None);
    assert_eq!(refusal(file.len() - 1, 600), Some(ImageError::TooManyBytes { most: file.len() - 1 }));
    assert_eq!(refusal(file.len(), 599), Some(ImageError::TooManyPixels { size: Size::new(30, 20), most: 599 }));
    let mut announced = file.to_vec();
    announced[16..24].copy_from_slice(&[60_000_u32.to_be_bytes(); 2].concat());
    let checksum = crc32fast::hash(&announced[12..29]);
    announced[29..33].copy_from_slice(&checksum.to_be_bytes());
    assert!(matches!(open(announced).err(), Some(ImageError::TooManyPixels { .. })));
    assert_eq!(open(pattern(65_536, 1)).err(), Some(ImageError::TooLong(Size::new(65_536, 1))));
}

#[test]
fn every_processor_gives_the_text_and_the_pixels_of_transformers() {
    for case in recorded("processors") {
        let (name, processor) = (&case["name"], processor(&case));
        assert_eq!(case["placeholder"], processor.tokens.placeholder, "{name}");
        let Normalization { rescale, mean, std } = processor.normalization;
        for (channel, byte) in [10.0, 99.0, 250.0].into_iter().enumerate() {
            let (got, wanted) = ((byte * rescale - mean[channel]) / std[channel], &case["normalized"][channel]);
            assert!((f64::from(got) - wanted.as_f64().unwrap()).abs() < 1e-5, "{name}: {got} is not {wanted}");
        }
        for wanted in case["answers"].as_array().unwrap() {
            let [width, height] = serde_json::from_value(wanted["size"].clone()).unwrap();
            let file = open(pattern(width, height)).unwrap();
            let layout = processor.layout(file.size());
            let tiles = layout.cut(&file).unwrap();
            let got = json!({
                "size": [width, height],
                "text": crc32fast::hash(layout.text.as_bytes()),
                "tiles": [tiles.len(), tiles[0].width, tiles[0].height],
                "pixels": crc32fast::hash(&Vec::from_iter(tiles.iter().flat_map(|tile| tile.rgb.clone()))),
            });
            assert_eq!(got, *wanted, "{name}");
        }
    }
}

/// The `file`'s pixels with an EXIF orientation.
fn oriented(file: &[u8], orientation: u8) -> Vec<u8> {
    let (image, mut saved) = (image::load_from_memory(file).unwrap(), Vec::new());
    let mut encoder = PngEncoder::new(&mut saved);
    let exif = [&b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"[..], &[orientation], &[0; 6]].concat();
    encoder.set_exif_metadata(exif).unwrap();
    image.write_with_encoder(encoder).unwrap();
    saved
}

#[test]
fn a_photo_that_exif_turns_has_the_tiles_of_one_that_was_saved_upright() {
    for (index, case) in recorded("processors").iter().enumerate() {
        let (processor, saved, orientation) = (processor(case), pattern(301, 70), 5 + index as u8 % 4);
        let (mut image, mut upright) = (image::load_from_memory(&saved).unwrap(), Vec::new());
        image.apply_orientation(Orientation::from_exif(orientation).unwrap());
        image.write_to(&mut Cursor::new(&mut upright), ImageFormat::Png).unwrap();
        let files = [oriented(&saved, orientation), upright].map(|file| open(file).unwrap());
        let [got, wanted] = files.map(|file| processor.layout(file.size()).cut(&file).unwrap());
        assert!(got == wanted, "{}", case["name"]);
    }
}

#[test]
fn a_phones_photo_of_50_million_pixels_is_decoded_within_the_least_default_budget() {
    const OF_ONE_REQUEST: usize = (512 << 20) / 16 * 9;
    let announced = |name: &str| {
        let mut file = bytes(&recorded("files").into_iter().find(|case| case["name"] == name).unwrap()["file"]);
        let frame = file.windows(4).position(|it| matches!(it, [0xff, 0xc0 | 0xc2, 0, 17])).unwrap();
        file[frame + 5..frame + 9].copy_from_slice(&[6144_u16, 8160].map(u16::to_be_bytes).concat());
        file.resize(25 << 20, 0);
        ImageFile::open(Arc::new(file), FileLimits { bytes: usize::MAX, pixels: usize::MAX }).unwrap()
    };
    let [wide, tall, progressive] = ["JPEG", "JPEG, turned", "JPEG, progressive"].map(announced);
    for (model_type, settings) in [
        ("qwen3_vl", json!({"patch_size": 16, "max_pixels": 1 << 24})),
        ("smolvlm", json!({"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}})),
        ("gemma3", json!({"size": {"width": 896, "height": 896}})),
        ("gemma4", json!({})),
        ("mistral3", json!({"size": {"longest_edge": 1540}})),
    ] {
        let (processor, _) =
            read(&json!({"model_type": model_type}), &[("preprocessor_config.json", &settings)]).unwrap();
        let fits = |file: &ImageFile| processor.layout(file.size()).working_bytes(file) <= OF_ONE_REQUEST;
        assert_eq!([&wide, &tall, &progressive].map(fits), [true, true, false], "{model_type}");
    }
}

#[test]
fn an_image_of_any_aspect_has_a_token_for_each_row_and_tiles_within_the_bound() {
    let mut random = StdRng::seed_from_u64(0);
    let slivers = [pattern(20_000, 1), pattern(1, 20_000)].map(|file| open(file).unwrap());
    for case in recorded("processors") {
        let (name, processor) = (&case["name"], processor(&case));
        for _ in 0..300 {
            let [width, height] = [(); 2].map(|()| 4000_f64.powf(random.random()) as usize);
            let layout = processor.layout(Size::new(width, height));
            let (tiles, rows) = (layout.tile_rows().count(), layout.tile_rows().sum::<usize>());
            assert!(rows > 0 && layout.text.matches(&processor.tokens.row).count() == rows, "{name} {width} {height}");
            assert!(layout.tile_bytes() <= 3 * tiles * processor.most_pixels(), "{name} {width} {height}");
        }
        for file in &slivers {
            let tiles = processor.layout(file.size()).cut(file).unwrap();
            assert!(tiles.iter().all(|it| (1..=processor.most_pixels()).contains(&(it.width * it.height))), "{name}");
        }
    }
}

#[test]
fn qwen_shrinks_a_photo_to_the_rows_that_the_server_can_encode() {
    for case in recorded("processors").into_iter().filter(|case| case["name"].as_str().unwrap().contains("qwen")) {
        let mut processor = processor(&case);
        processor.keep_to(256);
        assert!(processor.layout(Size::new(4032, 3024)).tile_rows().sum::<usize>() <= 256, "{}", case["name"]);
    }
}

#[test]
fn the_two_files_of_transformers_4_read_as_the_one_of_5() {
    for case in recorded("processors") {
        let mut outer = case["saved"].clone();
        let image = outer.as_object_mut().unwrap().remove("image_processor").unwrap();
        let (old, _) = read(&case, &[("processor_config.json", &outer), ("preprocessor_config.json", &image)]).unwrap();
        let [old, new] = [old, processor(&case)].map(|it| (it.layout(Size::new(333, 250)).text, it.normalization));
        assert_eq!(old, new, "{}", case["name"]);
    }
}

#[test]
fn a_setting_that_cannot_be_honoured_is_named_with_its_file() {
    let qwen = json!({"model_type": "qwen2_5_vl", "vision_config": {"patch_size": 14}, "overrides": {"fps": 2}});
    let read = |case: &Value, settings: Value| read(case, &[("preprocessor_config.json", &settings)]);
    for (settings, words) in [
        (json!({"merge_size": 0}), "in preprocessor_config.json, `merge_size` must be a whole number"),
        (json!({"size": {"longest_edge": "big"}}), "`size.longest_edge` must be"),
        (json!({"image_std": [1, 0, 1]}), "`image_std` must be three positive numbers"),
        (json!({"resample": 0}), "`resample` must be"),
        (json!({"do_resize": false}), "`do_resize` must be true"),
        (json!({"patch_size": 16}), "`patch_size` is 16, and config.json's vision tower needs 14"),
    ] {
        let cause = read(&qwen, settings).err().unwrap().cause;
        assert!(cause.contains(words), "{cause}");
    }
    assert!(read(&qwen, json!({})).unwrap().1.concat().contains("`fps` in --mm-processor-kwargs"));
    let (_, warnings) = read(&json!({"model_type": "gemma3"}), json!({"do_pan_and_scan": true})).unwrap();
    assert!(warnings.concat().contains("to turn it on"), "{warnings:?}");
}
