//! Opens a GGUF file as a model, and reads its weights. The input is the start of the file. Zeros follow it, so that a
//! short header is a whole model.

#![no_main]

use penstock_gguf::header_bytes;
use penstock_model::Model;
use penstock_protocol::Folders;

const ZEROS: u64 = 1 << 20;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    std::fs::write(&file, input).expect("it can be written");
    _ = header_bytes(file.path());
    file.as_file().set_len(input.len() as u64 + ZEROS).expect("it can grow");
    if let Ok(model) = Model::open(&Folders::of_gguf(file.path()), None) {
        let ranks = model.max_shards().min(2);
        let model = model.for_shard(ranks - 1, ranks);
        let slots = model.spec.network.slots();
        _ = (model.weight_bytes(), model.block_bytes(1));
        slots.matrices.iter().for_each(|slot| _ = model.read_floats(slot).expect("the file holds its tensors"));
        slots.vectors.iter().for_each(|slot| _ = model.read_vector(slot).expect("the file holds its tensors"));
    }
});
