//! The parts of a shard's start that are the same on every device.

use std::fs::File;

use penstock_model::{ConfigFile, Model};
use penstock_protocol::{Folders, LoadError, Peers, Setup};

/// The whole model in `folders`, in the setup's types.
pub(super) fn open_model(setup: &Setup, folders: &Folders) -> Result<Model, LoadError> {
    Ok(Model::open(folders, setup.precision)?.quantized(setup.quantization).with_kv_cache(setup.kv_cache_dtype))
}

/// This shard's part of the model, and of the draft model.
pub(super) fn open_models(setup: &Setup) -> Result<(Model, Option<Model>), LoadError> {
    let mut model = open_model(setup, &setup.folders)?;
    let draft = match &setup.draft {
        Some(folders) => Some(match ConfigFile::in_folder(&folders.config).fields() {
            Ok(fields) if folders.gguf.is_none() && Model::is_draft_head(&fields) => {
                model.open_head(folders, fields)?
            }
            _ => open_model(setup, folders)?,
        }),
        None => model.take_own_head().filter(|_| setup.own_head).transpose()?,
    };
    let split = |model: Model| match &setup.peers {
        Some(peers) => model.for_shard(peers.rank, peers.ranks),
        None => model,
    };
    Ok((split(model), draft.map(split)))
}

pub(super) fn shared_file(peers: &Peers) -> Result<File, LoadError> {
    File::options().read(true).write(true).open(&peers.memory).map_err(|error| {
        LoadError::new(
            format!("a shard cannot open the memory that it shares: {error}"),
            "Check that /proc is mounted.",
        )
    })
}

pub(super) fn load_error(error: penstock_kernels::Error) -> LoadError {
    use penstock_kernels::Error;
    let remedy = match error {
        Error::Memory { .. } => {
            "Lower --max-batch-total-tokens, choose a 16-bit --dtype, or give the server more memory."
        }
        Error::GpuMemory { .. } => {
            "Lower --max-batch-prefill-tokens or --max-concurrent-requests, which size a step's buffers, choose a 16-bit \
             --dtype, raise --num-shard, or free the GPU of other programs."
        }
        Error::Gpu(_) => "Run `penstock selftest --device cuda`, or serve with --device cpu.",
        Error::Threads(_) => "Lower --threads, or raise the limit on the number of processes.",
        Error::Read(ref error) if error.kind() == std::io::ErrorKind::InvalidData => {
            "Check that config.json belongs with these weights, or else download or quantize the model again."
        }
        Error::Read(_) => "Check that the weight files are readable, and that nothing is writing to them.",
    };
    LoadError::new(format!("the shard could not load the model: {error}"), remedy)
}
