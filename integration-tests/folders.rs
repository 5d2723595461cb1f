//! Folders that are not quite the model's, and archives.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::TempDir;

use crate::support::{Launch, Tiny, assert_mentions};

type Packer = tar::Builder<GzEncoder<File>>;

fn pack(scratch: &TempDir, add: impl FnOnce(&mut Packer) -> std::io::Result<()>) -> PathBuf {
    let path = scratch.path().join("model.tar.gz");
    let mut packer = tar::Builder::new(GzEncoder::new(File::create(&path).unwrap(), Compression::fast()));
    add(&mut packer).and_then(|()| packer.into_inner()?.finish()).unwrap();
    path
}

fn copy(tiny: &Tiny, to: &Path) {
    fs::create_dir_all(to).unwrap();
    fs::read_dir(tiny.folder())
        .unwrap()
        .flatten()
        .for_each(|file| _ = fs::copy(file.path(), to.join(file.file_name())).unwrap());
}

#[test]
fn an_archive_serves_with_the_model_at_its_root_or_in_a_folder_and_leaves_nothing_behind() {
    let (tiny, scratch, temporary) = (Tiny::new("t5"), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for folders in [&["."][..], &["opt/ml/model"], &["checkpoint-9"], &["checkpoint-9", "final"]] {
        let archive =
            pack(&scratch, |packer| folders.iter().try_for_each(|folder| packer.append_dir_all(folder, tiny.folder())));
        tiny.assert_served_by(&Launch::new(archive).env("TMPDIR", temporary.path()).start());
        assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 0);
    }
}

#[test]
fn an_archive_that_is_unclear_damaged_too_large_or_reaches_outside_is_refused() {
    let (tiny, scratch) = (Tiny::new("t5"), tempfile::tempdir().unwrap());
    let two = pack(&scratch, |packer| {
        ["checkpoint-90", "checkpoint-100"].iter().try_for_each(|it| packer.append_dir_all(it, tiny.folder()))
    });
    assert_mentions(
        &Launch::new(&two).refusal(),
        &["model.tar.gz has no config.json", "checkpoint-100 would load", "checkpoint-90"],
    );
    assert_mentions(&Launch::new(&two).flags("--max-archive-bytes 9999").refusal(), &["9999", "--max-archive-bytes"]);
    fs::write(&two, &fs::read(&two).unwrap()[..20_000]).unwrap();
    assert_mentions(&Launch::new(&two).refusal(), &["model.tar.gz", "cut short"]);

    let linked = pack(&scratch, |packer| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Symlink);
        header.set_size(0);
        packer.append_link(&mut header, "config.json", tiny.path("config.json"))
    });
    assert_mentions(&Launch::new(linked).refusal(), &["config.json", "not in the archive", "tar czhf"]);
    assert_mentions(
        &Launch::new(tiny.path("model.safetensors")).refusal(),
        &["is a file", "folder that holds config.json"],
    );
}

#[test]
fn a_folder_without_a_config_lists_what_it_holds_and_names_the_latest_checkpoint() {
    let (tiny, scratch) = (Tiny::new("llama"), tempfile::tempdir().unwrap());
    ["checkpoint-90", "checkpoint-100"].iter().for_each(|folder| copy(&tiny, &scratch.path().join(folder)));
    fs::write(scratch.path().join("notes.txt"), "").unwrap();
    assert_mentions(
        &Launch::new(scratch.path()).refusal(),
        &["no config.json", "notes.txt", "checkpoint-100 would load"],
    );
    fs::write(scratch.path().join("config.json"), r#"{"learning_rate": 1}"#).unwrap();
    assert_mentions(&Launch::new(scratch.path()).refusal(), &["no weights", "checkpoint-100 would load"]);
    assert_mentions(
        &Launch::new(scratch.path().join("checkpoint-10")).refusal(),
        &["does not exist", "checkpoint-100/"],
    );
}

#[test]
fn a_read_only_folder_serves_and_is_not_written_to() {
    let tiny = Tiny::new("llama");
    let set_mode = |mode: u32| fs::set_permissions(tiny.folder(), fs::Permissions::from_mode(mode)).unwrap();
    let changed = || fs::metadata(tiny.folder()).unwrap().modified().unwrap();
    let before = changed();
    set_mode(0o555);
    tiny.assert_served_by(&tiny.launch().start());
    set_mode(0o755);
    assert_eq!(changed(), before);
}
