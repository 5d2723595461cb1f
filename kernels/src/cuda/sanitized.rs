//! What running under compute-sanitizer needs. Memory is then left unwritten, so that initcheck can see a read of it.

use super::kernels::Kernels;
use super::launch::{Grid, Launch, Params};
use super::params::{Gather, Rows};

/// The values that a thread reads at once.
const QUAD: usize = 4;

/// Launches that write the padding which the last quad of each row reaches into. `reader` ignores those values,
/// but initcheck cannot know that.
pub(super) fn padding_for(kernels: &Kernels, reader: &Launch) -> Vec<Launch> {
    let rows = reader.grid.blocks[0];
    let (inputs, width) = match reader.params {
        Params::AddNorm(it) => (vec![(it.hidden, rows), (it.delta, rows)], it.norm.width),
        Params::Activate(it) => (vec![(it.sums, rows), (it.sums.skip(it.gated_at as usize), rows)], it.width),
        Params::Mix(it) => (vec![(it.parts, rows * it.count as usize)], it.width),
        Params::MixExperts(it) => (vec![(it.parts, rows * it.top_k as usize), (it.output, rows)], it.width),
        Params::Sample(it) => (vec![(it.logits, rows)], it.vocabulary),
        _ => return Vec::new(),
    };
    let (width, padding) = (width as usize, (width as usize).next_multiple_of(QUAD) - width as usize);
    // A gather gives zeros for the rows that it does not hold.
    let launch = |(input, rows): (Rows, usize)| {
        kernels.gather.on(Grid::across(rows, padding), Gather::copy(input, input.skip(width), 0, padding))
    };
    inputs.into_iter().filter(|(input, _)| !input.data.is_null()).map(launch).collect()
}
