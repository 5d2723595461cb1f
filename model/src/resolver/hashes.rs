//! The numbers of an n-gram hash. They follow from the config, and transformers takes the saved ones if there are any.
//! Those differ once a vocabulary has been resized.

use penstock_protocol::LoadError;

use crate::checkpoint::Checkpoint;
use crate::spec::{ModelSpec, NgramHash};

pub(crate) fn follow_saved_hashes(spec: &mut ModelSpec, checkpoint: &Checkpoint) -> Result<(), LoadError> {
    let connections = spec.network.main.hyper.iter_mut().flat_map(|hyper| &mut hyper.connections);
    connections
        .flat_map(|connection| &mut connection.ngrams)
        .try_for_each(|ngrams| follow(&mut ngrams.hash, checkpoint))
}

fn follow(hash: &mut NgramHash, checkpoint: &Checkpoint) -> Result<(), LoadError> {
    let sizes = Vec::from_iter(hash.sizes.iter().map(|&size| i64::from(size)));
    let offsets = Vec::from_iter(sizes.iter().scan(0, |next, size| Some(std::mem::replace(next, *next + size))));
    for (name, stored) in &checkpoint.tensors {
        let (len, needed) = match name.split_once(&hash.module).map(|(_, buffer)| buffer) {
            Some(".layer_multipliers") => (hash.multipliers.len(), None),
            Some(".ngram_heads_vocab_sizes") => (sizes.len(), Some(&sizes)),
            Some(".ngram_heads_offsets") => (offsets.len(), Some(&offsets)),
            _ => continue,
        };
        match ((stored.shape == [len]).then(|| stored.read_integers()).flatten(), needed) {
            (Some(saved), None) => hash.multipliers = saved,
            (Some(saved), Some(needed)) if saved == *needed => {}
            _ => {
                return Err(LoadError::new(
                    format!(
                        "`{name}` in {} is not the {len} int64 numbers that config.json's `ngram_size`, \
                         `heads_per_ngram` and `ngram_vocab_size_base` call for",
                        checkpoint.name
                    ),
                    "Check that config.json and the weights were saved from the same model, and that no tool has \
                     converted this tensor to floats.",
                ));
            }
        }
    }
    Ok(())
}
