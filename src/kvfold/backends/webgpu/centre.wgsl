// The mean key of a full page, which is the centre of the next. A workgroup takes one page.

@group(0) @binding(0) var<storage> slab: array<u32>;
@group(0) @binding(1) var<storage> tasks: array<vec2u>;  // the page, and its stream
@group(0) @binding(2) var<storage, read_write> centres: array<f32>;

fn word(index: u32) -> u32 {
    return slab[index];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let page = tasks[group.x].x;
    for (var channel = thread; channel < K.width; channel += THREADS) {
        var keys: array<f32, TOKENS>;
        for (var slot = 0u; slot < TOKENS; slot++) {
            // The product is exact, so it does not matter whether the driver fuses it with the sum.
            keys[slot] = code_at(K, page, slot, channel) * scale_at(K, page, slot)
                + select(0.0, centre_at(page, channel), is_centred(page, slot));
        }
        // Halves are added to halves, in the reference's order.
        for (var half = TOKENS / 2u; half > 0u; half /= 2u) {
            for (var slot = 0u; slot < half; slot++) { keys[slot] += keys[slot + half]; }
        }
        centres[tasks[group.x].y * K.width + channel] = keys[0] * (1.0 / f32(TOKENS));
    }
}
