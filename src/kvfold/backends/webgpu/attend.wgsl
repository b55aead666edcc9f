// Carries the softmax of four rows (a row is one query of one head) over some pages of one stream.
// A thread takes a token for the logits, and then channels for the values.

struct Call {
    softcap: f32,
    window: i32,
    group: u32,
    turns: u32,  // the most pages that a workgroup takes
    done: u32,  // the pages of each stream that earlier dispatches took
}

struct Stream {
    start: i32,
    stop: i32,
    reach: i32,  // query i sees the slots up to reach + i
    first_page: u32,  // in `pages`
    end_page: u32,
}

struct State {
    output: array<vec4f, VALUE_WIDTH>,
    peak: vec4f,
    total: vec4f,  // 0 until a token has been seen
}

@group(0) @binding(0) var<storage> slab: array<u32>;
@group(0) @binding(1) var<storage> call: Call;
@group(0) @binding(2) var<storage> streams: array<Stream>;
@group(0) @binding(3) var<storage> pages: array<vec2u>;  // the first word, and the first slot
// [streams, blocks of rows, channels], scaled and in the stored basis: the key's channels, then the latent's.
@group(0) @binding(4) var<storage> queries: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> states: array<State>;

const LOWEST = vec4f(-3e38);
const HELD = (VALUE_WIDTH + THREADS - 1u) / THREADS;

var<workgroup> logits: array<vec4f, THREADS>;
var<workgroup> weights: array<vec4f, THREADS>;

fn word(index: u32) -> u32 {
    return slab[index];
}

fn logit_of(page: u32, slot: u32, query: u32) -> vec4f {
    var sum = vec4f();
    var centre = vec4f();
    if K.mantissa == 0u {
        for (var first = 0u; first < K.width; first += 32u / K.bits) {
            let codes = word(page + place_of(K, slot, first).x);
            for (var i = 0u; i < min(32u / K.bits, K.width - first); i++) {
                sum += queries[query + first + i] * level(K, codes >> shift_of(K, i));
                centre += queries[query + first + i] * centre_at(page, first + i);
            }
        }
    } else {
        for (var i = 0u; i < K.width; i++) { sum += queries[query + i] * code_at(K, page, slot, i); }
    }
    sum = sum * scale_at(K, page, slot) + select(vec4f(), centre, is_centred(page, slot));
    if LATENT {
        var latent = vec4f();
        for (var i = 0u; i < V.width; i++) { latent += queries[query + K.width + i] * code_at(V, page, slot, i); }
        sum += latent * scale_at(V, page, slot);
    }
    if call.softcap > 0.0 { sum = call.softcap * safe_tanh(sum / call.softcap); }
    return sum + bias_at(page, slot);
}

// A driver's tanh may overflow for large arguments and cancel for small ones.
fn safe_tanh(x: vec4f) -> vec4f {
    let s = x * x;
    let series = x * (1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0)))));
    return select(series, tanh(clamp(x, vec4f(-10.0), vec4f(10.0))), s >= vec4f(0.09));
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,  // the split, the block of rows and the stream
    @builtin(num_workgroups) size: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let stream = streams[id.z];
    let first_page = stream.first_page + call.done + id.x;
    let end_page = min(stream.end_page, first_page + call.turns * size.x);
    if first_page >= end_page { return; }

    let block = id.z * size.y + id.y;
    let state = &states[block * size.x + id.x];
    let query = block * (K.width + select(0u, V.width, LATENT));
    let newest = stream.reach + vec4i((4u * id.y + vec4u(0u, 1u, 2u, 3u)) / call.group);
    var total = (*state).total;
    var peak = select((*state).peak, LOWEST, total == vec4f());
    var output: array<vec4f, HELD>;
    for (var channel = thread; channel < V.width; channel += THREADS) {
        output[channel / THREADS] = (*state).output[channel];
    }

    for (var entry = first_page; entry < end_page; entry += size.x) {
        let page = pages[entry].x;
        let base = i32(pages[entry].y);
        // Other slots may hold anything, and are never read.
        let first = u32(clamp(max(stream.start, newest.x - call.window + 1) - base, 0, i32(TOKENS)));
        let end = u32(clamp(min(stream.stop, newest.w + 1) - base, 0, i32(TOKENS)));
        let age = newest - base - i32(thread);
        var visible = vec4(false);
        var logit = LOWEST;
        var scale = 0.0;
        if thread >= first && thread < end {
            visible = vec4u(age) < vec4u(u32(call.window));
            logit = select(LOWEST, logit_of(page, thread, query), visible);
            scale = scale_at(V, page, thread);
        }
        logits[thread] = logit;
        workgroupBarrier();
        let previous = peak;
        for (var slot = first; slot < end; slot++) { peak = max(peak, logits[slot]); }
        let decay = exp(max(previous - peak, vec4f(-200.0)));
        let weight = select(vec4f(), exp(logit - peak), visible);
        workgroupBarrier();
        logits[thread] = weight;
        weights[thread] = select(vec4f(), weight * scale, visible);
        workgroupBarrier();
        total *= decay;
        for (var slot = first; slot < end; slot++) { total += logits[slot]; }
        for (var channel = thread; channel < V.width; channel += THREADS) {
            var sum = output[channel / THREADS] * decay;
            for (var slot = first; slot < end; slot++) { sum += weights[slot] * code_at(V, page, slot, channel); }
            output[channel / THREADS] = sum;
        }
        workgroupBarrier();
    }

    storageBarrier();
    for (var channel = thread; channel < V.width; channel += THREADS) {
        (*state).output[channel] = output[channel / THREADS];
    }
    if thread == 0u {
        (*state).peak = peak;
        (*state).total = total;
    }
}
