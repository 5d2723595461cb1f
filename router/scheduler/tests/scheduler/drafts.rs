//! Stories of speculation. After a `>` the made-up model copies its prompt or source, but for each `x`.

use std::sync::Arc;

use penstock_protocol::{RopeLength, SamplingMetadata, Want};
use penstock_scheduler::{DraftCounts, Event, Finish, Request, Search, Speculation};

use crate::sim::{DRAFT_POSITIONS, END, Limits, POISON, Sim, beams, limits, request, speculation, tokens};

const LETTERS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

fn copying(text: &str, max_new_tokens: usize) -> Request {
    request(&format!("{text}>"), max_new_tokens)
}

fn with_ngrams(blocks: usize) -> Limits {
    Limits { speculation: speculation(7), ..limits(blocks) }
}

/// Rows cost nothing, so every draft is as long as it may be.
fn eager(blocks: usize) -> Limits {
    Limits { speculation: Speculation { early_row_cost: 0.0, row_cost: 0.0, ..speculation(7) }, ..limits(blocks) }
}

fn with_model(model_cost: f32) -> Sim {
    let speculation = Speculation { model_cost: Some(model_cost), ..speculation(7) };
    Sim::new(Limits { speculation, prefill_tokens: 1000, ..limits(1000) })
}

/// The rows of each step until all requests have ended.
fn rows(sim: &mut Sim) -> Vec<usize> {
    let steps = std::iter::from_fn(|| Some(sim.step()).filter(|entries| !entries.is_empty()));
    steps.map(|entries| entries.iter().map(|(_, positions)| positions.len()).sum()).collect()
}

#[test]
fn drafts_lengthen_as_a_copy_goes_on_and_stop_short_of_the_last_token() {
    let mut sim = Sim::new(with_ngrams(32));
    let id = sim.submit(copying(LETTERS, 30));
    let rows = rows(&mut sim);
    assert!(rows[1] == 1 && rows[1..rows.len() - 1].is_sorted() && rows.len() < 11, "{rows:?}");
    assert_eq!(sim.output(id, 0), tokens(&LETTERS[..30]));
    let DraftCounts { drafted, accepted } = sim.scheduler.load().from_ngrams;
    assert_eq!([drafted, accepted], [30 - rows.len() as u64; 2]);
}

#[test]
fn a_source_is_drafted_from_only_if_its_ids_are_the_decoders() {
    for from_source in [true, false] {
        let mut sim = Sim::new(Limits { speculation: Speculation { from_source, ..speculation(7) }, ..limits(32) });
        sim.submit(Request { source: tokens(LETTERS), ..request(">", 30) });
        sim.finish();
        assert_eq!(sim.scheduler.load().from_ngrams.drafted > 0, from_source);
    }
}

#[test]
fn a_block_is_found_by_the_tokens_that_were_accepted_and_never_by_those_that_were_not() {
    let mut sim = Sim::new(eager(32));
    let first = sim.submit(copying("ABCxEFGHIJK", 9));
    assert_eq!([sim.step(), sim.step()], [[(first, 0..12)], [(first, 12..20)]]);
    sim.scheduler.cancel(first, None);
    let drafted = sim.submit(request("ABCxEFGHIJK>ABCxEFGH?", 1));
    assert_eq!(sim.step(), [(drafted, 12..21)]);

    let second = sim.submit(copying("ABCDEFGHIJK", 9));
    sim.finish();
    let again = sim.submit(request("ABCDEFGHIJK>ABCDEFGH?", 1));
    assert_eq!((sim.output(second, 0).len(), sim.step()), (9, vec![(again, 20..21)]));
}

#[test]
fn a_draft_takes_only_free_blocks_and_gives_back_those_of_its_misses() {
    let mut sim = Sim::new(eager(6));
    let (id, other) = (sim.submit(copying("ABxDEFG", 12)), sim.submit_unguided(request("stuvw", 4)));
    sim.step();
    assert_eq!(sim.step(), [(id, 8..16), (other, 5..6)]);
    assert_eq!(sim.scheduler.load().blocks_in_use, 5);

    let mut sim = Sim::new(eager(5));
    let (id, other) = (sim.submit(copying("ABCDEFG", 12)), sim.submit_unguided(request("stuvw", 4)));
    sim.step();
    assert_eq!(sim.step(), [(id, 8..12), (other, 5..6)]);
    assert_eq!(sim.scheduler.load().preemptions, 0);
}

#[test]
fn a_draft_stops_short_of_a_forced_token_and_of_another_rope_length() {
    let mut sim = Sim::new(eager(32));
    let sampling = Arc::new(SamplingMetadata { forced: vec![(4, END)], ..SamplingMetadata::default() });
    sim.submit(Request { sampling, ..copying("ABCDEFGHI", 9) });
    assert_eq!(rows(&mut sim), [10, 3, 1, 4]);

    let mut limits = eager(32);
    limits.layout.rope_length = Some(RopeLength::LongSequence { past: 13 });
    let mut sim = Sim::new(limits);
    sim.submit(copying("ABCDEFGHI", 9));
    assert_eq!(rows(&mut sim), [10, 3, 14, 4]);
}

#[test]
fn beams_and_a_full_batch_get_no_drafts_and_choices_and_grammars_do() {
    let drafted = |submit: &dyn Fn(&mut Sim)| {
        let mut sim = Sim::new(Limits { prefill_tokens: 1000, ..eager(400) });
        submit(&mut sim);
        sim.finish();
        sim.scheduler.load().from_ngrams.drafted
    };
    let streams = |count| move |sim: &mut Sim| (0..count).for_each(|_| _ = sim.submit_unguided(copying(LETTERS, 20)));
    assert!(drafted(&streams(15)) > 0);
    assert_eq!(drafted(&streams(16)), 0);
    assert_eq!(drafted(&|sim| _ = sim.submit(Request { search: beams(2), ..copying(LETTERS, 20) })), 0);
    assert!(drafted(&|sim| _ = sim.submit_guided(copying(LETTERS, 20), "")) > 0);
    assert!(drafted(&|sim| _ = sim.submit(Request { search: Search::Choices(2), ..copying(LETTERS, 20) })) > 0);
}

#[test]
fn forced_text_takes_few_steps_unless_the_model_spells_it_otherwise() {
    let [spelled, misspelled] = [LETTERS.to_owned(), LETTERS.to_lowercase()].map(|forced| {
        let mut sim =
            Sim::new(Limits { speculation: Speculation { from_source: false, ..speculation(7) }, ..limits(32) });
        sim.submit_guided(Request { source: tokens(LETTERS), ..request(">", 26) }, &forced);
        (rows(&mut sim).len(), sim.scheduler.load().from_grammar)
    });
    assert!(spelled.0 <= 6 && spelled.1.accepted == spelled.1.drafted, "{spelled:?}");
    assert!(misspelled.0 == 26 && misspelled.1.drafted < 26 * 3, "{misspelled:?}");
}

#[test]
fn drafts_that_miss_cost_under_three_hundredths() {
    let mut sim = Sim::new(with_ngrams(1000));
    sim.submit(request("abc", 1000));
    let rows = rows(&mut sim);
    let time: f32 = rows.iter().map(|&rows| 1.0 + 0.1 * (rows - 1) as f32).sum();
    assert!(time < 1030.0, "{time}");
}

#[test]
fn a_step_waits_for_the_one_in_flight_only_while_drafts_are_likely() {
    let mut sim = Sim::overlapping(with_ngrams(32));
    let id = sim.submit(copying(LETTERS, 36));
    sim.finish();
    assert!((1..9).contains(&sim.ahead) && sim.scheduler.load().from_ngrams.accepted > 20, "{}", sim.ahead);
    assert_eq!(sim.output(id, 0), tokens(LETTERS));
}

#[test]
fn every_step_waits_for_a_draft_model_until_that_has_run_out_of_positions() {
    let [short, long] = [30, 2 * DRAFT_POSITIONS].map(|max_new_tokens| {
        // At this cost, the n-grams of a random text are not worth a row.
        let speculation = Speculation { early_row_cost: 0.4, model_cost: Some(0.1), ..speculation(7) };
        let mut sim = Sim::overlapping(Limits { speculation, ..limits(1000) });
        sim.submit(request("abc", max_new_tokens));
        sim.finish();
        sim.ahead
    });
    assert!(short == 0 && long > DRAFT_POSITIONS / 2, "{short} {long}");
}

#[test]
fn no_step_waits_for_drafts_that_are_off_or_have_no_room() {
    for (limits, streams) in [(limits(400), 1), (with_ngrams(400), 16)] {
        let mut sim = Sim::overlapping(Limits { prefill_tokens: 1000, ..limits });
        (0..streams).for_each(|_| _ = sim.submit_unguided(copying(LETTERS, 36)));
        sim.finish();
        assert_eq!(sim.ahead, 35);
    }
}

#[test]
fn an_end_token_in_an_accepted_run_ends_the_output() {
    let mut sim = with_model(0.01);
    sim.agreement = 100;
    let id = sim.submit(Request { end_tokens: vec![END], ..copying("ABC", 30) });
    assert_eq!((rows(&mut sim).len(), sim.output(id, 0)), (2, tokens("ABC.")));
    assert!(matches!(sim.events[&id].last(), Some(Event::Token { finish: Some(Finish::EndToken), .. })));
}

#[test]
fn a_draft_that_is_not_finite_is_computed_again_without_it() {
    let mut sim = with_model(0.01);
    (sim.agreement, sim.blunder) = (0, POISON);
    let id = sim.submit(copying("AB", 9));
    assert!(sim.step() == [(id, 0..3)] && sim.step()[0].1.len() > 1);
    assert_eq!([sim.step(), sim.step()], [[(id, 3..4)], [(id, 4..5)]]);
    assert_eq!(sim.output(id, 0), tokens("AB."));
}

#[test]
fn a_block_that_a_failed_draft_may_have_spoiled_leaves_the_prefix_cache() {
    let mut sim = with_model(0.01);
    (sim.agreement, sim.blunder) = (0, POISON);
    let id = sim.submit(copying("AB", 9));
    assert!(sim.step() == [(id, 0..3)] && sim.step()[0].1.len() > 1);
    sim.scheduler.cancel(id, None);
    let later = sim.submit(request("AB>A?", 1));
    assert_eq!(sim.step(), [(later, 0..5)]);
}

#[test]
fn nobody_reads_a_block_in_the_step_in_which_a_draft_could_spoil_it() {
    let mut sim = with_model(0.01);
    let id = sim.submit(copying("AB", 9));
    sim.step();
    let reader = sim.submit(request("AB>A?", 1));
    assert_eq!(sim.step(), [(id, 3..5), (reader, 0..5)]);
}

#[test]
fn a_draft_model_is_used_while_it_is_right_and_has_positions() {
    let mut sim = with_model(0.1);
    sim.submit(request("abc", 2 * DRAFT_POSITIONS));
    let mut asked_in_vain = 0;
    while let [(_, positions)] = &sim.step()[..] {
        if matches!(&sim.planned.entries[0].want, Want::Verify { draft: penstock_protocol::Draft::Model { .. }, .. }) {
            asked_in_vain += usize::from(positions.start >= DRAFT_POSITIONS);
        }
    }
    assert!(sim.scheduler.load().from_model.accepted as usize > DRAFT_POSITIONS / 2);
    assert!((1..=6).contains(&asked_in_vain), "{asked_in_vain}");
}

#[test]
fn a_draft_model_that_had_no_room_for_a_sequence_is_asked_again() {
    let mut sim = with_model(0.1);
    sim.submit(Request { source: tokens(LETTERS), ..request("^", 200) });
    let drafted = [false, true, false].map(|is_full| {
        sim.draft_model_is_full = is_full;
        let before = sim.scheduler.load().from_model.drafted;
        (0..20).for_each(|_| drop(sim.step()));
        sim.scheduler.load().from_model.drafted > before
    });
    assert_eq!(drafted, [true, false, true]);
}

#[test]
fn a_draft_model_that_is_wrong_is_seldom_asked_but_is_found_to_be_right_again() {
    let mut sim = with_model(0.3);
    let mut serve = |agreement| {
        sim.agreement = agreement;
        for _ in 0..20 {
            sim.submit_unguided(request(LETTERS, 100));
            sim.finish();
        }
        sim.scheduler.load().from_model
    };
    let wrong = serve(0);
    assert!((1..40).contains(&wrong.drafted), "{wrong:?}");
    assert!(serve(100).accepted > 1000);
}

#[test]
fn a_draft_model_reads_a_long_prompt_only_for_a_long_output() {
    for (max_new_tokens, is_used) in [(8, false), (100, true)] {
        let mut sim = with_model(0.3);
        sim.submit(request(&"0123456789".repeat(20), max_new_tokens));
        sim.finish();
        assert_eq!(sim.scheduler.load().from_model.drafted > 0, is_used);
    }
}

#[test]
fn a_draft_model_reads_a_long_source_only_for_a_long_output() {
    for (max_new_tokens, is_used) in [(8, false), (100, true)] {
        let mut sim = with_model(0.3);
        sim.submit(Request { source: tokens(&"0123456789".repeat(20)), ..request("^", max_new_tokens) });
        sim.finish();
        assert_eq!(sim.scheduler.load().from_model.drafted > 0, is_used);
    }
}

#[test]
fn after_a_crash_a_draft_model_reads_everything_again_only_if_much_output_is_left() {
    for (done, is_used) in [(40, true), (88, false)] {
        let mut sim = with_model(0.3);
        sim.agreement = 100;
        let id = sim.submit(request(&"0123456789".repeat(20), 100));
        while sim.output(id, 0).len() < done {
            assert!(!sim.step().is_empty());
        }
        sim.crash();
        let before = sim.scheduler.load().from_model.drafted;
        sim.finish();
        assert_eq!(sim.scheduler.load().from_model.drafted > before, is_used);
    }
}

#[test]
fn a_sequence_at_its_last_token_does_not_keep_the_draft_model_from_another() {
    let mut sim = with_model(0.1);
    sim.submit_unguided(request(&"0123456789".repeat(20), 100));
    sim.submit_unguided(request("xyz", 2));
    sim.step();
    sim.step();
    assert!(sim.scheduler.load().from_model.drafted > 0);
}
