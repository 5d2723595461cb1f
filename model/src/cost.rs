//! The FLOPs of a prefill and the bytes that a decode step reads, for rooflines and for sizing speculative drafts.
//! Norms, biases and activations are left out.

use penstock_ops::{Attention, MatmulShape, Scan, ScanRule};

use crate::Model;
use crate::spec::{FeedForward, Layer, MatrixSlot, Recurrent, SelfAttention, Stack, VectorSlot};

type Slots = Layer<MatrixSlot, VectorSlot>;

impl Model {
    /// The floating-point operations from a prompt or source of `length` tokens to its first logits.
    pub fn prefill_operations(&self, length: usize) -> f64 {
        let network = &self.spec.network;
        let (source, prompt) = if network.encoder.is_some() { (length, 1) } else { (0, length) };
        let encoder = network.encoder.as_ref().map_or(0.0, |encoder| multiply_adds(encoder, source, source, 0));
        // Of the last layer's rows, only the one that gives logits goes through the feed-forward.
        2.0 * (encoder + multiply_adds(&network.main, prompt, 1, source) + self.head().map_or(0.0, values))
    }

    /// The bytes of weights and KV cache that one decode step reads for `batch` sequences, each with `length` tokens
    /// and a `source`. An MoE is assumed to route its tokens evenly.
    pub fn decode_bytes(&self, batch: usize, length: usize, source: usize) -> f64 {
        let (network, rows) = (&self.spec.network, batch as f64);
        let bytes = |slot: &MatrixSlot| self.bytes_of(slot) as f64;
        // A recurrent state is read and written.
        let states = 2.0 * rows * self.state_bytes(1) as f64;
        // Of the per-layer and n-gram embeddings, a token reads only its own row.
        let tables = network.main.embedding.per_layer.iter().flat_map(|it| &it.pieces).map(|piece| &piece.table);
        let tables = tables.chain(network.main.ngrams().flat_map(|ngrams| &ngrams.tables));
        let for_inputs = all_for_inputs(&network.main).map(bytes).sum::<f64>()
            + rows * tables.map(|table| bytes(table) / table.outputs() as f64).sum::<f64>();
        let cache = self.cache_shape(1);
        let layer_bytes = |layer: &Slots| {
            let (dense, experts, share) = feed_forward(layer);
            let cached = scores(layer, length, source).map(|(it, keys)| {
                seen(it, length - 1, keys) * cache.kv_bytes(it.heads) + indexed(it, length - 1) * cache.dtype.bytes()
            });
            attention(layer).chain(dense).map(bytes).sum::<f64>()
                + experts.iter().map(bytes).sum::<f64>() * (1.0 - (1.0 - share).powf(rows))
                + rows * cached.sum::<usize>() as f64
        };
        network.main.layers.iter().map(layer_bytes).sum::<f64>() + self.head().map_or(0.0, bytes) + states + for_inputs
    }

    /// The floating-point operations that each token of context adds to a decoder's row. Recurrent layers add none.
    pub fn operations_per_key(&self) -> usize {
        let own = self.spec.network.main.layers.iter().flat_map(|layer| scores(layer, 1, 0));
        own.map(|(Attention { heads, .. }, keys)| 2 * keys * heads.num_heads * (heads.head_dim + heads.value_dim)).sum()
    }

    /// The distinct shapes of the model's matmuls.
    pub fn matmul_shapes(&self) -> Vec<MatmulShape> {
        let (network, mut shapes) = (&self.spec.network, Vec::new());
        let of_layers = network.stacks().flat_map(|stack| &stack.layers).flat_map(|layer| {
            let (dense, experts, _) = feed_forward(layer);
            let source = layer.source_projection().map(|it| &it.weights);
            attention(layer).chain(source).chain(dense).chain(experts)
        });
        for slot in of_layers.chain(all_for_inputs(&network.main)).chain(self.head()) {
            let (fusion, dtype) = (slot.fusion, self.format_of(slot).dtype());
            let shape = MatmulShape { outputs: slot.outputs(), inputs: slot.inputs(), fusion, dtype };
            if !shapes.contains(&shape) {
                shapes.push(shape);
            }
        }
        shapes
    }
}

/// Counts the multiply-adds for one sequence of `rows` tokens, of which `kept` go on once the last keys and values
/// are stored.
fn multiply_adds(stack: &Stack<MatrixSlot, VectorSlot>, rows: usize, kept: usize, source: usize) -> f64 {
    let attend = |(scores @ Attention { heads, .. }, keys): (&Attention<VectorSlot>, usize), attending: usize| {
        let seen = (rows - attending..rows).map(|position| seen(scores, position, keys)).sum::<usize>();
        (heads.num_heads * (heads.head_dim + heads.value_dim) * seen) as f64
    };
    let last = stack.last_to_store();
    let of_layer = |(index, layer): (usize, &Slots)| {
        let (dense, experts, share) = feed_forward(layer);
        let [attending, fed] = [index <= last, index < last].map(|takes_all| if takes_all { rows } else { kept });
        let globals = layer.attention().zip(layer.global_block());
        attending as f64 * attention(layer).chain(per_layer(stack, index)).map(values).sum::<f64>()
            + source as f64 * layer.source_projection().map_or(0.0, |it| values(&it.weights))
            + globals.map_or(0.0, |(own, block)| (rows / block) as f64 * values(&own.input.weights))
            + scores(layer, rows, source).map(|it| attend(it, attending)).sum::<f64>()
            + fed as f64
                * (dense.into_iter().map(values).sum::<f64>() + share * experts.iter().map(values).sum::<f64>())
    };
    let select = |attention: &SelfAttention<MatrixSlot, VectorSlot>| {
        let heads = attention.indexer.as_ref().map_or(0, |indexer| indexer.num_heads);
        (0..rows).map(|position| heads * indexed(&attention.scores, position)).sum::<usize>() as f64
    };
    stack.layers.iter().enumerate().map(of_layer).sum::<f64>()
        + stack.attentions().map(select).sum::<f64>()
        + rows as f64 * connections(stack).map(values).sum::<f64>()
        + (rows * stack.recurrents().map(recurrence).sum::<usize>()) as f64
}

/// The matrices that the layer `index` has for its per-layer input.
fn per_layer(stack: &Stack<MatrixSlot, VectorSlot>, index: usize) -> impl Iterator<Item = &MatrixSlot> {
    stack.embedding.per_layer.iter().flat_map(move |inputs| inputs.matrices(index))
}

/// Those of all layers, the projections between the embeddings and the residual stream, and the hyper-connections.
fn all_for_inputs(stack: &Stack<MatrixSlot, VectorSlot>) -> impl Iterator<Item = &MatrixSlot> {
    let of_layers = (0..stack.layers.len()).flat_map(|index| per_layer(stack, index));
    of_layers.chain(stack.embedding.projections.iter().flatten()).chain(connections(stack))
}

/// The projections of the hyper-connections and of their n-gram embeddings.
fn connections(stack: &Stack<MatrixSlot, VectorSlot>) -> impl Iterator<Item = &MatrixSlot> {
    stack.connections().flat_map(|connection| connection.projections()).map(|linear| &linear.weights)
}

/// How many of so many `keys` a query at `position` reads.
fn seen(scores: &Attention<VectorSlot>, position: usize, keys: usize) -> usize {
    scores.heads.index.map_or(scores.mask.visible(position, keys).len(), |index| index.seen(position))
}

/// The values of the index keys that are scored for it.
fn indexed(scores: &Attention<VectorSlot>, position: usize) -> usize {
    let index = scores.heads.index.filter(|index| index.finished(position) > index.top_k);
    index.map_or(0, |index| index.finished(position) * index.dim)
}

/// A layer's self-attention, and its cross-attention or side keys, each with the number of its keys.
fn scores(layer: &Slots, length: usize, source: usize) -> impl Iterator<Item = (&Attention<VectorSlot>, usize)> {
    let cross =
        layer.other_scores().map(|scores| (scores, layer.global_block().map_or(source, |block| length / block)));
    layer.attention().map(|own| (&own.scores, length)).into_iter().chain(cross)
}

/// The mixer's and the cross-attention's projections that each of a layer's own tokens goes through.
fn attention(layer: &Slots) -> impl Iterator<Item = &MatrixSlot> {
    let cross = layer.cross_attention.iter().flat_map(|cross| [&cross.body.queries, &cross.body.output]);
    let cross = cross.chain(layer.recurrent().into_iter().flat_map(|recurrent| recurrent.projections()));
    layer.attention().into_iter().flat_map(|own| own.matrices()).chain(cross.map(|it| &it.weights))
}

/// The multiply-adds of one token's convolution and scan. The delta rule reads its state twice, and Mamba-2 once.
fn recurrence(layer: &Recurrent<MatrixSlot, VectorSlot>) -> usize {
    let sweeps = |scan: &Scan<VectorSlot>| if matches!(scan.rule, ScanRule::Delta) { 3 } else { 2 };
    let scan = layer.scanner.as_ref().map_or(0, |it| sweeps(&it.scan) * it.scan.heads.state_len());
    layer.convolution.taps * layer.convolution.channels + scan
}

/// The matrices that every row goes through, those of the experts, and the share of the experts that a row takes.
fn feed_forward(layer: &Slots) -> (Vec<&MatrixSlot>, &[MatrixSlot], f64) {
    match &layer.feed_forward.body {
        FeedForward::Absent => (Vec::new(), &[], 0.0),
        FeedForward::Dense(dense) => (vec![&dense.up.weights, &dense.down.weights], &[], 0.0),
        FeedForward::Moe(moe) => {
            let share = moe.routing.top_k as f64 / moe.experts.len() as f64;
            (moe.dense_matrices().collect(), moe.experts.as_flattened(), share)
        }
    }
}

fn values(slot: &MatrixSlot) -> f64 {
    (slot.outputs() * slot.inputs()) as f64
}
