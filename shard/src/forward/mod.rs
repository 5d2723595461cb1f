//! The one forward pass, for every spec and back end.

mod pass;

use penstock_kernels::{Activation, BLOCK_TOKENS, Backend, Batch, Choice, ChoiceError, Chosen, Epilogue, Result};
use penstock_protocol::{Block, Setup, Source, Token};

use self::pass::{Buffers, Pass, project};
use crate::Model;
use crate::load::{Matrix, load};
use crate::spec::{CachePlace, CachePlan, Network};

/// Rows of logits held at once. Scoring a long prompt would otherwise take gigabytes.
const LOGIT_ROWS: usize = 128;

/// The rows of one pass through a stack.
#[derive(Default)]
pub(crate) struct Rows {
    pub(crate) tokens: Vec<Token>,
    pub(crate) positions: Vec<u32>,
    /// The length of sequence that each row's position is rotated for.
    pub(crate) lengths: Vec<usize>,
    /// One for each cache group.
    pub(crate) own: Vec<Batch>,
    /// Where each row's source is.
    pub(crate) cross: Batch,
}

pub(crate) struct Forward<B: Backend> {
    network: Network<Matrix<B>, B::Vector>,
    plan: CachePlan,
    cache: B::Cache,
    /// One layer's keys and values: an encoder layer is done with them before the next begins.
    encoder_cache: Option<B::Cache>,
    buffers: Buffers<B>,
    logits: B::Buffer,
    /// This shard's part of the logits, if there are several.
    own_logits: Option<B::Buffer>,
    /// Whether this is the shard that chooses tokens.
    pub(crate) chooses: bool,
}

impl<B: Backend> Forward<B> {
    pub(crate) fn new(backend: &B, model: &Model, setup: &Setup) -> Result<Self> {
        let (spec, rows) = (&model.spec.network, setup.step_tokens.max(setup.source_tokens));
        let plan = CachePlan::of(&spec.decoder);
        // At worst each source is one token, and takes a block.
        let encoder_blocks = setup.source_tokens.min(setup.blocks);
        let encoder_cache = spec.encoder.as_ref().map(|encoder| model.cache_shape(encoder.heads, 1, encoder_blocks));
        Ok(Self {
            network: load(backend, model)?,
            cache: backend.cache(model.cache_shape(spec.decoder.heads, plan.layers_per_block, setup.blocks))?,
            encoder_cache: encoder_cache.map(|shape| backend.cache(shape)).transpose()?,
            buffers: Buffers::new(backend, spec, rows)?,
            logits: backend.buffer(LOGIT_ROWS, model.output_vocabulary())?,
            own_logits: setup
                .peers
                .as_ref()
                .map(|_| backend.buffer(LOGIT_ROWS, spec.head.weights.outputs()))
                .transpose()?,
            chooses: setup.peers.as_ref().is_none_or(|peers| peers.rank == 0),
            plan,
        })
    }

    pub(crate) fn groups(&self) -> usize {
        self.plan.groups.len()
    }

    pub(crate) fn copy_block(&mut self, backend: &B, from: Block, to: Block) -> Result<()> {
        backend.copy_block(&mut self.cache, from, to)
    }

    /// Encodes the sources, and caches the keys and values that each decoder layer will read from them.
    pub(crate) fn encode(&mut self, backend: &B, sources: &[Source]) -> Result<()> {
        let (Some(stack), Some(cache), [_, ..]) = (&self.network.encoder, &mut self.encoder_cache, sources) else {
            return Ok(());
        };
        let (mut rows, mut own, mut blocks) = (Rows::default(), Batch::default(), 0..);
        let pad = stack.embedding.positions.as_ref().and_then(|positions| positions.pad);
        for Source { tokens, table } in sources {
            let scratch: Vec<Block> = blocks.by_ref().take(tokens.len().div_ceil(BLOCK_TOKENS)).collect();
            rows.tokens.extend(tokens);
            let counted = tokens.iter().map(|&token| u32::from(Some(token) != pad));
            rows.positions.extend(counted.scan(0, |next, step| Some(std::mem::replace(next, *next + step))));
            own.push(tokens.len(), 0, tokens.len(), &scratch);
            rows.cross.push(tokens.len(), 0, tokens.len(), table);
        }
        rows.own = vec![own];
        let places = vec![CachePlace { group: 0, layer: 0 }; stack.layers.len()];
        Pass::new(backend, stack, &rows, cache, &mut self.buffers).run(&places, None)?;

        let Buffers { normed: encoded, wide, .. } = &mut self.buffers;
        for (index, layer) in self.network.decoder.layers.iter().enumerate() {
            if let Some(cross) = &layer.cross_attention {
                project(backend, encoded, &cross.body.source, wide)?;
                backend.rope_store(wide, None, &rows.cross, &mut self.cache, index)?;
            }
        }
        Ok(())
    }

    /// Runs the decoder, and applies one choice to the logits of each of the rows `wanted`, if it chooses.
    pub(crate) fn decode(
        &mut self,
        backend: &B,
        rows: &Rows,
        wanted: &[u32],
        choices: &[Choice],
    ) -> Result<Vec<std::result::Result<Chosen, ChoiceError>>> {
        let pass = Pass::new(backend, &self.network.decoder, rows, &mut self.cache, &mut self.buffers);
        pass.run(&self.plan.places, Some(wanted))?;
        let Buffers { normed, delta: some, .. } = &mut self.buffers;
        let (head, activation) =
            (&self.network.head, self.network.logit_cap.map_or(Activation::Identity, Activation::SoftCap));
        let mut chosen = Vec::new();
        for (index, choices) in choices.chunks(LOGIT_ROWS).enumerate() {
            let range: Vec<u32> = ((index * LOGIT_ROWS) as u32..).take(choices.len()).collect();
            backend.select_rows(normed, &range, some)?;
            let epilogue = Epilogue { bias: head.bias.as_ref(), activation };
            backend.matmul(some, &head.weights, epilogue, self.own_logits.as_mut().unwrap_or(&mut self.logits))?;
            if let Some(own) = &self.own_logits {
                backend.all_gather(own, &self.network.logit_widths, &mut self.logits)?;
            }
            if self.chooses {
                chosen.extend(backend.choose(&mut self.logits, choices)?);
            }
        }
        Ok(chosen)
    }
}
