//! Reads a model's folder as the launcher does. The input is its files: each a name, a line feed and the content, with
//! [`SEPARATOR`] between them.

#![no_main]

use std::path::Path;

use penstock_model::{ConfigFile, Model};
use penstock_protocol::Folders;
use penstock_tokenizer::{Tokenizer, TokenizerConfig};

const SEPARATOR: &[u8] = b"\n====\n";
const ARCHIVE: &str = "model.tar";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let scratch = tempfile::tempdir().expect("a temporary folder");
    let folder = scratch.path();
    write_files(input, folder);
    if let Ok(unpacked) = tempfile::tempdir_in(folder) {
        _ = penstock_hub::archive::unpack(&folder.join(ARCHIVE), unpacked.path(), 1 << 20);
    }
    let adapter = folder.join("adapter_config.json").exists().then(|| folder.to_owned());
    if let Ok(model) = Model::open(&Folders { adapter, ..Folders::one(folder) }, None) {
        _ = (model.weight_bytes(), model.block_bytes(1), model.cache_layout());
    }
    let config = ConfigFile::in_folder(folder).fields().unwrap_or_default();
    _ = Tokenizer::load(folder, &config);
    _ = TokenizerConfig::read(folder, &config, None).map(|config| config.chat_template(folder));
});

fn write_files(mut input: &[u8], folder: &Path) {
    while !input.is_empty() {
        let end = input.windows(SEPARATOR.len()).position(|bytes| bytes == SEPARATOR).unwrap_or(input.len());
        let mut file = input[..end].splitn(2, |&byte| byte == b'\n');
        let name = String::from_utf8_lossy(file.next().unwrap_or_default()).replace('/', "");
        _ = std::fs::write(folder.join(name), file.next().unwrap_or_default());
        input = input.get(end + SEPARATOR.len()..).unwrap_or_default();
    }
}
