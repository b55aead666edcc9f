// The arithmetic of formats/codecs.py, on one token. The bytes have to be the same, and WGSL lets a
// driver divide approximately and assume that nothing is infinite, so those steps are done on bits.

const SMALLEST_SCALE = 0x1p-100f;

var<private> token: array<f32, WIDEST>;

fn is_finite(bits: u32) -> bool {
    return (bits & 0x7F800000u) != 0x7F800000u;
}

// Rounds to nearest even.
fn shift_down(bits: u32, count: u32) -> u32 {
    return (bits + (1u << (count - 1u)) - 1u + ((bits >> count) & 1u)) >> count;
}

fn round_up_to_bfloat16(x: f32) -> f32 {
    return bitcast<f32>((bitcast<u32>(x) + 0xFFFFu) & 0xFFFF0000u);
}

// A mantissa of 24 bits, and the biased exponent.
fn normalised(x: f32) -> vec2i {
    let bits = bitcast<i32>(x);
    if bits >= 0x800000 { return vec2i((bits & 0x7FFFFF) | 0x800000, bits >> 23u); }
    let shift = countLeadingZeros(bits) - 8;
    return vec2i(bits << u32(shift), 1 - shift);
}

// a / b, correctly rounded, for a >= 0 and b > 0. An overflow gives a finite number above every code.
fn divide(a: f32, b: f32) -> f32 {
    if bitcast<u32>(a) == 0u { return 0.0; }
    let top = normalised(a);
    let bottom = normalised(b);
    let behind = u32(top.x < bottom.x);
    let exponent = min(top.y - bottom.y + 127 - i32(behind), 254);
    let divisor = u32(bottom.x);
    var rest = (u32(top.x) << behind) - divisor;
    var quotient = 1u;
    for (var step = 0; step < 3; step++) {
        quotient = (quotient << 8u) | ((rest << 8u) / divisor);
        rest = (rest << 8u) % divisor;
    }
    let mantissa = shift_down((quotient << 1u) | u32(rest != 0u), u32(clamp(3 - exponent, 2, 28)));
    return bitcast<f32>((u32(max(exponent - 1, 0)) << 23u) + mantissa);
}

// `zero` is 0, but the driver cannot know that, so it cannot fuse a product into the first sums.
fn rotate_block(first: u32, size: u32, normaliser: f32, zero: u32) {
    var state = 1u;
    for (var i = first; i < first + size; i++) {
        state = state * 1664525u + 1013904223u;
        token[i] = bitcast<f32>(bitcast<u32>(token[i] * normaliser) ^ (state & 0x80000000u) ^ zero);
    }
    for (var span = 1u; span < size; span *= 2u) {
        for (var pair = 0u; pair < size / 2u; pair++) {
            let i = first + 2u * pair - (pair & (span - 1u));
            let low = token[i];
            let high = token[i + span];
            token[i] = low + high;
            token[i + span] = low - high;
        }
    }
}

fn rotate(width: u32, zero: u32) {
    let levels = firstLeadingBit(width);
    let size = 1u << levels;
    let normaliser = bitcast<f32>(select(0x3F800000u, 0x3F3504F3u, levels % 2u == 1u) - ((levels / 2u) << 23u));
    rotate_block(0u, size, normaliser, zero);
    if size < width { rotate_block(width - size, size, normaliser, zero); }
}

fn largest_of(p: Plane) -> f32 {
    var largest = 0u;
    for (var i = 0u; i < p.width; i++) { largest = max(largest, bitcast<u32>(token[i]) & 0x7FFFFFFFu); }
    return bitcast<f32>(largest);
}

// The code of a size from 0 to p.largest.
fn float_code(p: Plane, size: f32) -> u32 {
    let bits = bitcast<u32>(size);
    let rebias = 128u - (1u << (p.bits - 2u - p.mantissa));
    let exponent = bits >> 23u;
    if exponent > rebias { return shift_down(bits - (rebias << 23u), 23u - p.mantissa); }
    return shift_down((bits & 0x7FFFFFu) | 0x800000u, min(24u - p.mantissa + rebias - exponent, 26u));
}

fn nearest_level(p: Plane, x: f32) -> f32 {
    return clamp(floor(x) + 0.5, -zero_code(p), zero_code(p));
}

// What to multiply the token by before rounding, and its scale.
fn integer_step(p: Plane, largest: f32) -> vec2f {
    if p.bits == 8u {
        let scale = round_up_to_bfloat16(largest * 0x1p-7f);
        return vec2f(divide(1.0, scale), scale);
    }
    let to_grid = divide(160.0, largest);
    var best = vec3f(-1.0, 0.0, 0.0);  // the fit, the gain and the overlap
    var sums: vec3f;
    for (var step = 0; step < 6; step++) {
        let gain = divide(p.first_reach + p.reach_step * f32(step), largest);
        sums = vec3f();
        for (var i = 0u; i < p.width; i++) {
            let wanted = round(token[i] * to_grid);
            let got = nearest_level(p, token[i] * gain);
            sums += vec3f(got * wanted, got * got, wanted * wanted);
        }
        let fit = divide(sums.x * sums.x, sums.y);
        if fit > best.x { best = vec3f(fit, gain, sums.x); }
    }
    return vec2f(best.y, divide(divide(sums.z, max(best.z, 1.0)), to_grid));
}
