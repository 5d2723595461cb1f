// The kernels of a recurrent layer. In those that keep a state, the grid's x is the span.
#pragma once
#include "activation.cuh"

DEVICE float* state_in(const StateSlots& states, unsigned slot) { return states.data + slot * states.stride; }

// A thread takes one channel through CONVOLVED_ROWS rows, which the grid's z picks. A state is [history, channels].
KERNEL(convolve, Convolve, 256) {
    const StateRun run = p.states.runs[blockIdx.x];
    const unsigned channel = place_in_row(), begin = blockIdx.z * CONVOLVED_ROWS, history = (p.taps - 1) * p.dilation;
    if (channel >= p.channels || begin >= run.rows) return;
    // The input at a place in the span, counted from the oldest position of the state.
    const auto input = [&](unsigned place) {
        if (place < history) {
            return run.from == NO_SLOT ? 0.0f : state_in(p.states, run.from)[place * p.channels + channel];
        }
        const unsigned row = run.first + place - history;
        return load(p.input, row, channel) * (p.gated ? load(p.input, row, p.channels + channel) : 1.0f);
    };
    // It goes from the oldest on, so it may move a state within its own slot.
    const auto store_state = [&](unsigned slot, unsigned index) {
        for (unsigned age = 0; age < history; age++) {
            state_in(p.states, slot)[age * p.channels + channel] = input(index + 1 + age);
        }
    };
    for (unsigned index = begin; index < min(run.rows, begin + CONVOLVED_ROWS); index++) {
        const unsigned row = run.first + index, slot = p.states.stores[row];
        float sum = p.bias ? p.bias[channel] : 0.0f;
        for (unsigned tap = 0; tap < p.taps; tap++) {
            sum += p.weights[tap * p.channels + channel] * input(index + tap * p.dilation);
        }
        const float gate = p.gated ? load(p.input, row, 2 * p.channels + channel) : 1.0f;
        store(p.output, row, channel, apply_activation(p.activation, p.cap, p.alpha, sum) * gate);
        if (slot != NO_SLOT && slot != run.from) store_state(slot, index);
    }
    // Only the first rows' thread reads the slot that the span starts from, so it alone may overwrite it.
    if (begin == 0 && run.returns_at != NO_SLOT) store_state(run.from, run.returns_at - run.first);
}

// A thread block keeps SCAN_COLUMNS columns of a head's state in registers through all of a span's tokens. The grid's y
// is the value head, and its z picks the columns. A column's lanes take its keys in turn, and a state in memory is
// [value_heads, value_dim, key_dim].
//
// Tokens go through shared memory, SCAN_COLUMNS at a time, each prepared by the lanes of one column. There the keys
// are in such an order that a lane reads its own in quads.
template <unsigned KEYS>
DEVICE void scan(const Recur& p) {
    constexpr unsigned OWN = KEYS / SCAN_LANES, TOKENS = SCAN_COLUMNS;
    struct Token {
        float query[KEYS], key[KEYS], values[SCAN_COLUMNS], query_scale, key_scale, decay, strength;
    };
    Token* const tokens = (Token*)shared_memory();
    const StateRun run = p.states.runs[blockIdx.x];
    const unsigned head = blockIdx.y, part = threadIdx.x % SCAN_LANES, team = threadIdx.x / SCAN_LANES;
    const unsigned first_column = blockIdx.z * SCAN_COLUMNS, column = first_column + team;
    const unsigned keys = p.key_heads * p.key_dim, first_key = head / (p.value_heads / p.key_heads) * p.key_dim;
    const u64 in_slot = ((u64)head * p.value_dim + column) * p.key_dim + part;
    const bool is_delta = !p.skip;
    const float skip = is_delta ? 0.0f : p.skip[head], dt_bias = p.dt_bias[head], rate = expf(p.a_log[head]);
    const unsigned first_value = 2 * keys + head * p.value_dim + first_column;
    // How many of the state's values this lane has.
    const unsigned held = column < p.value_dim ? ceil_div(p.key_dim - min(part, p.key_dim), SCAN_LANES) : 0;
    const auto quad_at = [&](unsigned i) { return i * SCAN_LANES + 4 * part; };

    float state[OWN] = {};
    if (run.from != NO_SLOT && held) {
        const float* const from = state_in(p.states, run.from) + in_slot;
#pragma unroll
        for (unsigned i = 0; i < OWN; i++) state[i] = i < held ? from[i * SCAN_LANES] : 0.0f;
    }
    for (unsigned done = 0; done < run.rows; done += TOKENS) {
        const unsigned count = min(TOKENS, run.rows - done), first = run.first + done;
        const bool prepares = team < count;
        const float* const inputs = (const float*)address(p.input, first + (prepares ? team : 0), 0);
        // These are loaded before the sums below, so that all loads wait for memory together.
        float values[SCAN_COLUMNS / SCAN_LANES];
#pragma unroll
        for (unsigned i = 0; i < SCAN_COLUMNS / SCAN_LANES; i++) {
            const unsigned at = i * SCAN_LANES + part;
            values[i] = prepares && first_column + at < p.value_dim ? inputs[first_value + at] : 0.0f;
        }
        const float raw = prepares ? load(p.steps, first + team, head) + dt_bias : 0.0f;
        const float gate = prepares && is_delta ? load(p.steps, first + team, p.value_heads + head) : 0.0f;
        const unsigned own_slot = lane() < count ? p.states.stores[first + lane()] : NO_SLOT;
        // The next tokens come to the L2 cache while these are worked on.
        if (done + TOKENS + team < run.rows) {
            const float* const next = (const float*)address(p.input, first + TOKENS + team, 0);
            for (unsigned at = part / 2 * 32; at < p.key_dim; at += SCAN_LANES / 2 * 32)
                prefetch(next + part % 2 * keys + first_key + at);
            prefetch(part == 0 ? (const char*)(next + first_value) : address(p.steps, first + TOKENS + team, head));
        }
        // It returns the factor that normalizes what it copies.
        const auto copy = [&](unsigned start, float divisor, float* to) {
            float squares = 0;
#pragma unroll 4
            for (unsigned i = 0; i < OWN; i += 4) {
                Quad own;
#pragma unroll
                for (unsigned j = 0; j < 4; j++) {
                    const unsigned at = (i + j) * SCAN_LANES + part;
                    own.at[j] = prepares && at < p.key_dim ? inputs[start + at] : 0.0f;
                    squares += own.at[j] * own.at[j];
                }
                *(float4*)(to + quad_at(i)) = {own.at[0], own.at[1], own.at[2], own.at[3]};
            }
            squares = across_warp<SCAN_LANES>(squares, Sum());
            return is_delta ? 1 / sqrtf((squares + p.l2_eps) * divisor) : 1.0f;
        };
        const float query_scale = copy(first_key, p.key_dim, tokens[team].query);
        const float key_scale = copy(keys + first_key, 1, tokens[team].key);
#pragma unroll
        for (unsigned i = 0; i < SCAN_COLUMNS / SCAN_LANES; i++) tokens[team].values[i * SCAN_LANES + part] = values[i];
        if (prepares && part == 0) {
            const float dt = fminf(fmaxf(raw > 20 ? raw : log1pf(expf(raw)), p.least_dt), p.most_dt);
            tokens[team].query_scale = query_scale;
            tokens[team].key_scale = key_scale;
            tokens[team].decay = expf(-dt * rate);
            tokens[team].strength = is_delta ? sigmoid(gate) : dt;
        }
        __syncthreads();

        // Every token runs the same instructions, so that the compiler cannot round some of them in another way.
#pragma unroll 1
        for (unsigned index = 0; index < count; index++) {
            const Token& token = tokens[index];
            const auto read_by = [&](const float* probe) {
                Quad sums = {};
#pragma unroll
                for (unsigned i = 0; i < OWN; i += 4) {
                    const Quad quad = load_quad(probe + quad_at(i));
#pragma unroll
                    for (unsigned j = 0; j < 4; j++) sums.at[j] += quad.at[j] * state[i + j];
                }
                return across_warp<SCAN_LANES>((sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]), Sum());
            };
            const unsigned slot = __shfl_sync(WHOLE_WARP, own_slot, index);
            const float value = token.values[team], decay = token.decay;
            const float recalled = is_delta ? decay * token.key_scale * read_by(token.key) : 0.0f;
            const float written = token.strength * token.key_scale * (value - recalled);
#pragma unroll
            for (unsigned i = 0; i < OWN; i += 4) {
                const Quad key = load_quad(token.key + quad_at(i));
#pragma unroll
                for (unsigned j = 0; j < 4; j++) state[i + j] = decay * state[i + j] + key.at[j] * written;
            }
            const float read = token.query_scale * read_by(token.query) + skip * value;
            if (part == 0 && column < p.value_dim) store(p.output, first + index, head * p.value_dim + column, read);
            if (slot == NO_SLOT || !held) continue;
            float* const to = state_in(p.states, slot) + in_slot;
#pragma unroll
            for (unsigned i = 0; i < OWN; i++) {
                if (i < held) to[i * SCAN_LANES] = state[i];
            }
        }
        __syncthreads();
    }
}

KERNEL(scan_128, Recur, SCAN_COLUMNS* SCAN_LANES) { scan<128>(p); }
KERNEL(scan_256, Recur, SCAN_COLUMNS* SCAN_LANES) { scan<256>(p); }
KERNEL(scan_512, Recur, SCAN_COLUMNS* SCAN_LANES) { scan<512>(p); }

// One thread block for each row and group.
KERNEL(gated_norm, NormGate, 1024) {
    const unsigned row = blockIdx.x, begin = blockIdx.y * p.width + threadIdx.x, end = (blockIdx.y + 1) * p.width;
    const auto gate = [&](unsigned column) {
        return apply_activation(p.activation, p.cap, p.alpha, load(p.gates, row, column));
    };
    float squares = 0;
    if (p.squares.data && p.output.data) {
        squares = load(p.squares, row, p.group);
    } else {
        for (unsigned column = begin; column < end; column += blockDim.x) {
            const float value = load(p.input, row, column) * (p.gates_first ? gate(column) : 1.0f);
            squares += value * value;
        }
        squares = across_block(squares, Sum());
    }
    if (!p.output.data) {
        for (unsigned group = threadIdx.x; group < p.groups; group += blockDim.x) {
            store(p.squares, row, group, group == p.group ? squares : 0.0f);
        }
        return;
    }
    const float scale = 1 / sqrtf(squares / p.group_size + p.eps);
    for (unsigned column = begin; column < end; column += blockDim.x) {
        store(p.output, row, column, load(p.input, row, column) * gate(column) * scale * p.weight[column]);
    }
}
