// Sampling: from a row of logits to tokens and logprobs, by one thread block and without sorting.
//
// Probabilities are held as integer weights, so their sums are exact in any order, and a seed always samples the same
// token.
#pragma once
#include "rowwise.cuh"

// The weight of the best score.
constexpr float WHOLE_WEIGHT = 1ull << 40;

DEVICE u64 weight_of(float score) { return score > minus_infinity() ? (u64)(expf(score) * WHOLE_WEIGHT) : 0; }

// The point at `share` of `total`, short of the total itself.
DEVICE u64 share_of(u64 total, double share) {
    const u64 point = (u64)(share * (double)total);
    return point < total ? point : total - 1;
}

struct Logits {
    const Rows& rows;
    const unsigned vocabulary;
    float* const scores = (float*)address(rows, blockIdx.x, 0);

    // Several quads are loaded before the first is visited, since one thread block has few loads in flight otherwise.
    template <class Visit>
    DEVICE void each_quad(Visit visit) const {
        constexpr unsigned TOGETHER = 4;
        const unsigned step = 4 * blockDim.x;
        for (unsigned first = 4 * threadIdx.x; first < vocabulary; first += TOGETHER * step) {
            Quad quads[TOGETHER];
#pragma unroll
            for (unsigned i = 0; i < TOGETHER; i++)
                quads[i] = first + i * step < vocabulary ? load_quad(scores + first + i * step) : Quad{};
#pragma unroll
            for (unsigned i = 0; i < TOGETHER; i++) {
                if (first + i * step < vocabulary) visit(quads[i], first + i * step);
            }
        }
    }

    template <class Visit>
    DEVICE void each(Visit visit) const {
        each_quad([&](const Quad& quad, unsigned first) {
            for (unsigned i = 0; i < 4; i++) {
                if (first + i < vocabulary) visit(quad.at[i], first + i);
            }
        });
    }

    template <class Change>
    DEVICE void map(Change change) const {
        each_quad([&](const Quad& quad, unsigned first) {
            *(float4*)(scores + first) =
                float4{change(quad.at[0]), change(quad.at[1]), change(quad.at[2]), change(quad.at[3])};
        });
    }

    // The rank of this thread's best token that is not banned and ranks under `limit`, or zero.
    DEVICE u64 own_best(u64 limit = ~0ull) const {
        u64 best = 0;
        each([&](float score, unsigned token) {
            const u64 rank = ranked(score, token);
            if (score > minus_infinity() && rank < limit) best = Largest()(best, rank);
        });
        return best;
    }

    DEVICE u64 total_weight(float shift) const {
        u64 total = 0;
        each([&](float score, unsigned) { total += weight_of(score - shift); });
        return across_block(total, Sum());
    }

    // The first of each token's edits applies them all, in order.
    DEVICE void edit(const SampleRow& d) const {
        __syncthreads();
        for (unsigned first = threadIdx.x; first < d.edit_count; first += blockDim.x) {
            const unsigned token = d.edits[first].token;
            if (first > 0 && d.edits[first - 1].token == token) continue;
            float score = scores[token];
            for (unsigned i = first; i < d.edit_count && d.edits[i].token == token; i++) {
                const float amount = d.edits[i].amount;
                score = !d.edits[i].penalizes ? score + amount : score > 0 ? score / amount : score * amount;
            }
            scores[token] = score;
        }
        __syncthreads();
    }

    DEVICE void keep_only(const unsigned* allowed) const {
        each([&](float, unsigned token) {
            if (!(allowed[token / 32] >> token % 32 & 1)) scores[token] = minus_infinity();
        });
    }

    // Takes tokens by rising `cost` until their weights pass `goal`, and bans those that cost more than the last.
    // That cost is found eleven bits at a time, from a histogram of the tokens that agree with the bits so far.
    template <class Cost, class Weight>
    DEVICE void keep_until(u64 goal, Cost cost, Weight weight) const {
        u64* found = (u64*)(shared_memory() + REDUCTION_BYTES);
        unsigned* bins = (unsigned*)(found + 2);
        unsigned cut = 0, known = 0;
        for (int shift = 21; known != ~0u; shift = max(0, shift - 11)) {
            for (unsigned i = threadIdx.x; i < 2 * BINS; i += blockDim.x) bins[i] = 0;
            __syncthreads();
            each([&](float score, unsigned) {
                const unsigned key = ordered(cost(score)), bin = (key >> shift) % BINS;
                const u64 amount = (key & known) == cut ? weight(score) : 0;
                if (amount == 0) return;
                // Shared memory adds only 32 bits at once.
                const unsigned low = (unsigned)amount, carry = atomicAdd(&bins[bin], low) + low < low;
                if ((amount >> 32) + carry) atomicAdd(&bins[BINS + bin], (unsigned)(amount >> 32) + carry);
            });
            __syncthreads();
            const Run run(BINS, [&](unsigned bin) { return (u64)bins[BINS + bin] << 32 | bins[bin]; });
            if (run.holds(goal)) {
                found[0] = run.find(goal);
                found[1] = goal;
            }
            __syncthreads();
            cut |= (unsigned)found[0] << shift;
            goal = found[1];
            known = ~0u << shift;
        }
        map([&](float score) { return ordered(cost(score)) > cut ? minus_infinity() : score; });
    }

    // Applies top-k, top-p, min-p and typical-p. The best score stays zero until the last of them.
    DEVICE void cut(const SampleRow& d) const {
        const auto falling = [](float score) { return -score; };
        const auto likelihood = [](float score) { return weight_of(score); };
        if (d.top_k > 0 && d.top_k < vocabulary) keep_until(d.top_k - 1, falling, [](float) { return 1ull; });
        if (d.top_p >= 0) keep_until(reaching(total_weight(0), d.top_p), falling, likelihood);
        if (d.min_p >= 0) {
            const float least = logf(d.min_p);
            map([&](float score) { return score < least ? minus_infinity() : score; });
        }
        if (d.typical_p >= 0) {
            const u64 total = total_weight(0);
            float weighted = 0;
            each([&](float score, unsigned) { weighted += score > minus_infinity() ? score * expf(score) : 0.0f; });
            const float mean = across_block(weighted, Sum()) / (total / WHOLE_WEIGHT);
            keep_until(reaching(total, d.typical_p), [&](float score) { return fabsf(score - mean); }, likelihood);
        }
    }

    // A sum that passes this has reached `share` of `total`.
    DEVICE static u64 reaching(u64 total, float share) { return Largest()(share_of(total, share), 1ull) - 1; }
};

KERNEL(sample, Sample, 1024) {
    const SampleRow d = p.row_params[blockIdx.x];
    const Logits logits = {p.logits, p.vocabulary};
    const bool leads = threadIdx.x == 0;
    const auto conclude = [&](unsigned status, unsigned top) {
        if (!leads) return;
        d.report[0] = status;
        d.report[1] = top;
        if (status != SAMPLED_OK || d.sampler_count == 0) p.kept[blockIdx.x] = 0;
    };

    u64 own = 0, best = 0;
    logits.each(
        [&](float score, unsigned token) { own = Largest()(own, is_finite(score) ? ranked(score, token) : ~0ull); });
    best = across_block(own, Largest());
    if (best == ~0ull) return conclude(NOT_FINITE, 0);
    const auto rank_again = [&] { best = across_block(own = logits.own_best(), Largest()); };

    if (d.log_softmax_first) {
        const float largest = score_of(best), log_total = logf(logits.total_weight(largest) / WHOLE_WEIGHT);
        logits.map([&](float score) { return score - largest - log_total; });
    }
    if (d.edit_count > 0) logits.edit(d);
    if (d.allowed) logits.keep_only(d.allowed);
    if (d.log_softmax_first || d.edit_count > 0 || d.allowed) rank_again();

    // A logprob is a score less `reported_shift` and `log_total`.
    float shift = 0, reported_shift = 0, log_total = 0;
    const auto report = [&](unsigned place, unsigned token) {
        d.report[2 + 2 * place] = token;
        d.report[3 + 2 * place] = __float_as_uint(logits.scores[token] - reported_shift - log_total);
        if (place == 0 && d.sampler_count > 0) p.kept[blockIdx.x] = token;
    };
    // Only the thread that had the best token has to look for its next.
    unsigned top = 0;
    const auto report_top = [&] {
        while (top < d.top && best != 0) {
            if (own == best) report(d.sampler_count + top, index_of(best));
            if (++top == d.top) break;
            if (own == best) own = logits.own_best(best);
            best = across_block(own, Largest());
        }
    };

    u64 total = 1;
    if (d.log_softmax_last) {
        if (!is_finite(score_of(best))) return conclude(NOTHING_LEFT, 0);
        if (d.filters) {
            const float largest = score_of(best);
            logits.map([&](float score) { return (score - largest) / d.temperature; });
            if (d.logprobs_before_cuts) {
                log_total = logf(logits.total_weight(0) / WHOLE_WEIGHT);
                rank_again();
                report_top();
            }
            logits.cut(d);
            rank_again();
        }
        shift = score_of(best);
        total = logits.total_weight(shift);
        if (!d.logprobs_before_cuts) {
            reported_shift = shift;
            log_total = logf(total / WHOLE_WEIGHT);
        }
    }

    bool is_random = false;
    for (unsigned place = 0; place < d.sampler_count; place++) {
        const SamplerParams sampler = d.samplers[place];
        if (sampler.kind == SamplerKind::Greedy && best == 0) return conclude(NOTHING_LEFT, 0);
        if (sampler.kind == SamplerKind::Random) is_random = true;
        else if (leads) report(place, sampler.kind == SamplerKind::Greedy ? index_of(best) : sampler.token);
    }
    if (is_random) {
        const Run run(p.vocabulary, [&](unsigned token) { return weight_of(logits.scores[token] - shift); });
        for (unsigned place = 0; place < d.sampler_count; place++) {
            u64 goal = share_of(total, d.samplers[place].point);
            if (d.samplers[place].kind == SamplerKind::Random && run.holds(goal)) report(place, run.find(goal));
        }
    }
    if (!d.logprobs_before_cuts) report_top();
    conclude(SAMPLED_OK, top);
}
