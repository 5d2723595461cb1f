//! Sampling on the device, so that only a few words a row come back.

use std::iter::repeat;
use std::ptr::null;
use std::rc::Rc;

use super::kernels::Grid;
use super::operands::word;
use super::params::{
    BINS, CHOSEN, Choose, Decision, NOT_FINITE, NOTHING_LEFT, Picking, REDUCTION_BYTES, TokenEdit, Way,
};
use super::{Buffer, Shared};
use crate::{Choice, ChoiceError, Chosen, Edit, Error, Later, Pick, Result, Scale, Scored};

/// Rows of logits in one step.
pub(super) const MOST_KEPT: usize = 1 << 20;
/// The sums across the block, the bin that was found with the rest of its goal, and the bins.
const SHARED_BYTES: u32 = REDUCTION_BYTES + (2 + BINS) * size_of::<u64>() as u32;

/// Where a row's results will be on the host.
struct Report {
    words: *const u32,
    picks: usize,
    top: usize,
}

impl Shared {
    pub(super) fn choose(self: &Rc<Self>, logits: &mut Buffer, choices: &[Choice], first: usize) -> Result<Later> {
        assert_eq!(logits.rows, choices.len(), "choose: each row needs one choice");
        if first + choices.len() > MOST_KEPT {
            return Err(Error::Gpu(format!("a step cannot have over {MOST_KEPT} rows of logits")));
        }
        let staged = choices.iter().map(|choice| self.stage_choice(choice, logits.width));
        let (decisions, reports): (Vec<_>, Vec<_>) = staged.collect::<Result<_>>()?;
        let decisions = self.queue().stage(&decisions)?;
        let params = Choose {
            logits: logits.view_wide(&mut self.queue()),
            decisions,
            kept: self.kept.pointer::<u32>().wrapping_add(first),
            vocabulary: word(logits.width),
        };
        let grid = Grid::within(logits.rows, logits.width, 32).sharing(SHARED_BYTES);
        // SAFETY: each row has a decision whose tokens are in the vocabulary, a report of its size, and a place to keep.
        unsafe { self.launch(self.kernels.choose.on(grid, params)) };

        let (shared, submission) = (self.clone(), self.queue().submission());
        Ok(Box::new(move || {
            shared.queue().wait_for(submission)?;
            // SAFETY: the queue is alive, the reports have come, and no later submission has taken their place.
            Ok(reports.iter().map(|report| unsafe { report.read() }).collect())
        }))
    }

    fn stage_choice(&self, choice: &Choice, vocabulary: usize) -> Result<(Decision, Report)> {
        let known = |token: u32| {
            Some(token).filter(|&token| (token as usize) < vocabulary).expect("choose: there is no such token")
        };
        let edits = choice.edits.iter().map(|&(token, edit)| match edit {
            Edit::Penalize(amount) => TokenEdit { token: known(token), amount, penalizes: true },
            Edit::Add(amount) => TokenEdit { token: known(token), amount, penalizes: false },
        });
        let mut edits: Vec<_> = edits.collect();
        // Being stable, it keeps one token's edits in their order.
        edits.sort_by_key(|edit| edit.token);
        let picks = choice.picks.iter().map(|&pick| match pick {
            Pick::Best => Picking { point: 0.0, token: 0, way: Way::Best },
            Pick::Draw(point) => Picking { point, token: 0, way: Way::Draw },
            Pick::Token(token) => Picking { point: 0.0, token: known(token), way: Way::Token },
        });
        let (picks, top, mut queue) = (picks.collect::<Vec<_>>(), choice.top.min(vocabulary), self.queue());
        let (report, filter) = (queue.expect(Report::words(picks.len(), top))?, choice.filter.as_ref());
        let allowed = choice.allowed.as_ref().map(|words| {
            let whole: Vec<u32> = words.iter().copied().chain(repeat(0)).take(vocabulary.div_ceil(32)).collect();
            queue.stage(&whole)
        });
        let decision = Decision {
            allowed: allowed.unwrap_or(Ok(null()))?,
            edits: queue.stage(&edits)?,
            picks: queue.stage(&picks)?,
            report: report.device,
            edit_count: word(edits.len()),
            pick_count: word(picks.len()),
            top: word(top),
            top_k: filter.and_then(|it| it.top_k).map_or(0, |count| word(count.min(vocabulary))),
            temperature: filter.map_or(1.0, |it| it.temperature),
            top_p: filter.and_then(|it| it.top_p).unwrap_or(-1.0),
            min_p: filter.and_then(|it| it.min_p).unwrap_or(-1.0),
            typical_p: filter.and_then(|it| it.typical_p).unwrap_or(-1.0),
            scales_first: choice.scale != Scale::Last,
            scales_last: choice.scale != Scale::First,
            filters: filter.is_some(),
            logprobs_before_cuts: filter.is_some_and(|it| it.logprobs_before_cuts),
        };
        Ok((decision, Report { words: report.host, picks: picks.len(), top }))
    }
}

impl Report {
    fn words(picks: usize, top: usize) -> usize {
        2 + 2 * (picks + top)
    }

    /// # Safety
    /// The words have come from the device, and are still there.
    unsafe fn read(&self) -> std::result::Result<Chosen, ChoiceError> {
        // SAFETY: the caller's.
        let words = unsafe { std::slice::from_raw_parts(self.words, Self::words(self.picks, self.top)) };
        let mut scored = words[2..].chunks(2).map(|pair| Scored { token: pair[0], logprob: f32::from_bits(pair[1]) });
        match words[0] {
            CHOSEN => Ok(Chosen {
                picked: scored.by_ref().take(self.picks).collect(),
                top: scored.take(words[1] as usize).collect(),
            }),
            NOT_FINITE => Err(ChoiceError::NotFinite),
            NOTHING_LEFT => Err(ChoiceError::NothingLeft),
            other => panic!("the device's verdict is {other}, which no kernel writes"),
        }
    }
}
