// The gated delta rule. webgpu.py puts these constants first:
// THREADS, KEY_WIDTH, PARTS, CHANNEL_GATE, NORMALIZE and NORM_EPSILON.
//
// A workgroup takes COLUMNS value channels of one head. PARTS threads share each of those, and each thread keeps
// its key channels of the state in registers across all tokens. A token needs one sum across threads, because
// the output can be read before the update: (S + k d^T)^T q = S^T q + (k . q) d.

const COLUMNS = THREADS / PARTS;
const HELD = (KEY_WIDTH + PARTS - 1u) / PARTS;
const PADDED_WIDTH = HELD * PARTS;

struct Sizes {
    tokens: u32,
    heads: u32,
    key_heads: u32,
    value_width: u32,
    modulo: u32,
    scale: f32,
}

@group(0) @binding(0) var<uniform> sizes: Sizes;
@group(0) @binding(1) var<storage, read> queries: array<f32>;
@group(0) @binding(2) var<storage, read> keys: array<f32>;
@group(0) @binding(3) var<storage, read> values: array<f32>;
@group(0) @binding(4) var<storage, read> gates: array<f32>;
@group(0) @binding(5) var<storage, read> betas: array<f32>;
@group(0) @binding(6) var<storage, read> initial_state: array<f32>;
@group(0) @binding(7) var<storage, read_write> final_state: array<f32>;
@group(0) @binding(8) var<storage, read_write> outputs: array<f32>;

var<workgroup> query: array<f32, PADDED_WIDTH>;
var<workgroup> key: array<f32, PADDED_WIDTH>;
var<workgroup> decay: array<f32, PADDED_WIDTH>;
var<workgroup> reads: array<vec2f, THREADS>;   // shares of S^T k and S^T q
var<workgroup> products: array<vec3f, PARTS>;  // shares of k . q, k . k and q . q

// WGSL leaves arithmetic on infinities open, so a gate of minus infinity is recognised by its bits.
fn decay_of(g: f32) -> f32 {
    return select(exp(g), 0.0, bitcast<u32>(g) == 0xff800000u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.z;
    let head = group.y;
    let key_head = select(head / (sizes.heads / sizes.key_heads), head % sizes.key_heads, sizes.modulo != 0u);
    let part = thread / COLUMNS;
    let lane = thread % COLUMNS;
    // Threads past the last value channel repeat it, so that they reach the barriers, and store nothing.
    let stores = group.x * COLUMNS + lane < sizes.value_width;
    let column = min(group.x * COLUMNS + lane, sizes.value_width - 1u);
    let first = part * HELD;
    let origin = ((row * sizes.heads + head) * KEY_WIDTH + first) * sizes.value_width + column;

    // WGSL promises zeroed workgroup memory, but wgpu does not deliver it.
    for (var c = KEY_WIDTH + thread; c < PADDED_WIDTH; c += THREADS) {
        query[c] = 0.0;
        key[c] = 0.0;
        decay[c] = 0.0;
    }

    var state: array<f32, HELD>;
    var own_key: array<f32, HELD>;
    for (var i = 0u; i < HELD; i++) {
        if first + i < KEY_WIDTH {
            state[i] = initial_state[origin + i * sizes.value_width];
        }
    }

    for (var token = 0u; token < sizes.tokens; token++) {
        let at = (row * sizes.tokens + token) * sizes.heads + head;
        let key_at = ((row * sizes.tokens + token) * sizes.key_heads + key_head) * KEY_WIDTH;
        for (var c = thread; c < KEY_WIDTH; c += THREADS) {
            query[c] = queries[key_at + c];
            key[c] = keys[key_at + c];
            decay[c] = decay_of(gates[select(at, at * KEY_WIDTH + c, CHANNEL_GATE)]);
        }
        workgroupBarrier();

        var recalled = vec2f();
        var product = vec3f();
        for (var i = 0u; i < HELD; i++) {
            let pair = vec2f(key[first + i], query[first + i]);
            own_key[i] = pair.x;
            state[i] *= decay[first + i];
            recalled += state[i] * pair;
            product += pair.xxy * pair.yxy;
        }
        reads[thread] = recalled;
        if lane == 0u {
            products[part] = product;
        }
        workgroupBarrier();

        recalled = vec2f();
        product = vec3f();
        for (var p = 0u; p < PARTS; p++) {
            recalled += reads[p * COLUMNS + lane];
            product += products[p];
        }
        let unit = select(vec2f(1.0), inverseSqrt(product.yz + NORM_EPSILON), NORMALIZE);
        let update = unit.x * betas[at] * (values[at * sizes.value_width + column] - unit.x * recalled.x);
        for (var i = 0u; i < HELD; i++) {
            state[i] += own_key[i] * update;
        }
        if stores && part == 0u {
            outputs[at * sizes.value_width + column] = sizes.scale * unit.y * (recalled.y + product.x * update);
        }
    }

    for (var i = 0u; i < HELD; i++) {
        if stores && first + i < KEY_WIDTH {
            final_state[origin + i * sizes.value_width] = state[i];
        }
    }
}
