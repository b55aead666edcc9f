// Encodes tokens into pages. A workgroup takes one page, and a thread one of its slots.

struct Task {
    page: u32,
    stream: u32,
    first: u32,  // the slots to write
    end: u32,
    source: u32,  // the token that goes into the first of them
    has_centre: u32,  // otherwise the centre of a new page is its first key
    fixed_scales: vec2f,  // 0 is a scale for each token
}

@group(0) @binding(0) var<storage, read_write> slab: array<atomic<u32>>;
@group(0) @binding(1) var<storage> tasks: array<Task>;
// Each token's key and then its value: the codes of an exact codec, and otherwise float32.
@group(0) @binding(2) var<storage> tokens: array<u32>;
@group(0) @binding(3) var<storage> centres: array<u32>;
@group(0) @binding(4) var<storage, read_write> clipped: atomic<u32>;

fn word(index: u32) -> u32 {
    return atomicLoad(&slab[index]);
}

// Atomic, because tokens share words.
fn put(index: u32, shift: u32, bits: u32, value: u32) {
    let mask = (0xFFFFFFFFu >> (32u - bits)) << shift;
    atomicAnd(&slab[index], ~mask);
    atomicOr(&slab[index], (value << shift) & mask);
}

fn put_bfloat16(start: u32, index: u32, value: u32) {
    put(start + index / 2u, index % 2u * 16u, 16u, value);
}

fn put_code(p: Plane, page: u32, slot: u32, channel: u32, code: u32) {
    let place = place_of(p, slot, channel);
    put(page + place.x, place.y, p.bits, code);
}

// Fills `token` in the stored basis, or with zeros if it has a non-finite element.
fn load_token(p: Plane, source: u32, zero: u32) -> bool {
    var finite = true;
    for (var i = 0u; i < p.width; i++) {
        finite = finite && is_finite(tokens[source + i]);
        token[i] = bitcast<f32>(tokens[source + i]);
    }
    if p.mantissa == 0u { rotate(p.width, zero); }
    finite = finite && is_finite(bitcast<u32>(largest_of(p)));
    if !finite {
        for (var i = 0u; i < p.width; i++) { token[i] = 0.0; }
    }
    return finite;
}

// Each of the two encoders returns the bits of the token's scale.
fn encode_floats(p: Plane, page: u32, slot: u32, fixed_scale: f32) -> u32 {
    let is_fixed = p.page_scale != 0u && bitcast<u32>(fixed_scale) != 0u;
    let scale = round_up_to_bfloat16(max(divide(largest_of(p), p.largest), SMALLEST_SCALE));
    var clips = 0u;
    for (var i = 0u; i < p.width; i++) {
        let bits = bitcast<u32>(token[i]);
        let size = divide(bitcast<f32>(bits & 0x7FFFFFFFu), select(scale, fixed_scale, is_fixed));
        clips += u32(is_fixed && size > p.largest);
        put_code(p, page, slot, i, float_code(p, min(size, p.largest)) | ((bits >> 31u) << (p.bits - 1u)));
    }
    if clips > 0u { atomicAdd(&clipped, clips); }
    if p.page_scale != 0u { atomicStore(&slab[page + p.page_scale], bitcast<u32>(select(1.0, fixed_scale, is_fixed))); }
    return bitcast<u32>(select(scale, 1.0, is_fixed)) >> 16u;
}

fn encode_integers(p: Plane, page: u32, slot: u32) -> u32 {
    var largest = largest_of(p);
    var sign = 0u;
    if p.centre != 0u {
        var rest = 0.0;
        for (var i = 0u; i < p.width; i++) { rest = max(rest, abs(token[i] - centre_at(page, i))); }
        if rest < largest {
            for (var i = 0u; i < p.width; i++) { token[i] -= centre_at(page, i); }
            largest = rest;
            sign = 0x8000u;
        }
    }
    let step = integer_step(p, max(largest, SMALLEST_SCALE));
    for (var i = 0u; i < p.width; i++) {
        put_code(p, page, slot, i, u32(nearest_level(p, token[i] * step.x) + zero_code(p)));
    }
    return select(shift_down(bitcast<u32>(step.y), 16u), 0u, largest < SMALLEST_SCALE) | sign;
}

fn encode(p: Plane, task: Task, slot: u32, source: u32, fixed_scale: f32) {
    if p.scales == 0u {
        for (var i = 0u; i < p.width; i++) { put_code(p, task.page, slot, i, tokens[source + i]); }
        return;
    }
    let finite = load_token(p, source, task.page >> 31u);
    var scale: u32;
    if p.mantissa == 0u {
        scale = encode_integers(p, task.page, slot);
    } else {
        scale = encode_floats(p, task.page, slot, fixed_scale);
    }
    put_bfloat16(task.page + p.scales, slot, select(0x7FC0u, scale, finite));
}

fn put_centre(task: Task, source: u32) {
    if task.has_centre == 0u { load_token(K, source, task.page >> 31u); }
    for (var i = 0u; i < K.width; i++) {
        let bits = select(centres[task.stream * K.width + i], bitcast<u32>(token[i]), task.has_centre == 0u);
        let rounded = shift_down(bits, 16u);
        put_bfloat16(task.page + K.centre, i, select(0u, rounded, is_finite(bits) && is_finite(rounded << 16u)));
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) slot: u32) {
    let task = tasks[group.x];
    let source = (task.source + slot - task.first) * (K.width + V.width);
    if task.first == 0u {
        for (var i = slot; i < PAGE_WORDS; i += THREADS) { atomicStore(&slab[task.page + i], 0u); }
    }
    storageBarrier();
    if K.centre != 0u && task.first == 0u && slot == 0u { put_centre(task, source); }
    storageBarrier();
    if slot >= task.first && slot < task.end {
        encode(K, task, slot, source, task.fixed_scales.x);
        encode(V, task, slot, source + K.width, task.fixed_scales.y);
        if BIASES != 0u { put_bfloat16(task.page + BIASES, slot, 0u); }
    }
}
