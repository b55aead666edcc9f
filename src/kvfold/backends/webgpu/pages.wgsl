// Decodes pages. Each shader has its own `fn word(index)`, which reads the slab that is bound.

// Offsets are in words from the start of a page. That of a part which the codec lacks is 0.
struct Plane {
    is_keys: bool,
    largest: f32,
    first_reach: f32,  // of the six in `Codec.reaches`
    reach_step: f32,
    bits: u32,
    mantissa: u32,  // 0 for integer codes
    width: u32,
    padded_width: u32,
    codes: u32,
    scales: u32,
    centre: u32,
    page_scale: u32,
}

const THREADS = 64u;

// Where element `index` of an integer word lies: even ones fill the low half, and odd ones the high half.
fn shift_of(p: Plane, index: u32) -> u32 {
    return 16u * (index % 2u) + p.bits * (index % (32u / p.bits) / 2u);
}

// The word that holds an element, and the element's lowest bit there.
fn place_of(p: Plane, slot: u32, channel: u32) -> vec2u {
    let packed = 32u / p.bits;
    let row = select(slot, channel, p.is_keys);
    let lane = select(channel, slot, p.is_keys);
    let lanes = select(p.padded_width, TOKENS, p.is_keys);
    if p.mantissa == 0u {
        return vec2u(p.codes + row / packed * lanes + lane, shift_of(p, row));
    }
    let index = row * lanes + lane;
    return vec2u(p.codes + index / packed, index % packed * p.bits);
}

fn largest_code(p: Plane) -> u32 {
    return 0xFFFFFFFFu >> (32u - p.bits);
}

fn zero_code(p: Plane) -> f32 {
    return 0.5 * f32(largest_code(p));
}

// The unscaled value of the code in the low bits of `bits`.
fn level(p: Plane, bits: u32) -> f32 {
    switch p.mantissa {
        case 0u: { return f32(bits & largest_code(p)) - zero_code(p); }
        case 23u: { return bitcast<f32>(bits); }
        case 7u: { return bitcast<f32>(bits << 16u); }
        case 10u: { return from_float16(bits); }
        case 2u: { return from_float16(bits << 8u); }
        default: { return 256.0 * from_float16(((bits & 0x80u) << 8u) | ((bits & 0x7Fu) << 7u)); }
    }
}

// By hand, because unpack2x16float may flush subnormals, and small FP8 codes become those.
fn from_float16(bits: u32) -> f32 {
    let size = bits & 0x7FFFu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7C00u);
    let subnormal = bitcast<u32>(f32(size) * 0x1p-24f);
    return bitcast<f32>(select(normal, subnormal, size < 0x400u) | ((bits & 0x8000u) << 16u));
}

fn code_at(p: Plane, page: u32, slot: u32, channel: u32) -> f32 {
    let place = place_of(p, slot, channel);
    return level(p, word(page + place.x) >> place.y);
}

// Entry `index` of an array of bfloat16, as the bits of a float32.
fn bfloat16_at(start: u32, index: u32) -> u32 {
    return (word(start + index / 2u) >> (index % 2u * 16u)) << 16u;
}

fn scale_at(p: Plane, page: u32, slot: u32) -> f32 {
    var scale = 1.0;
    if p.scales != 0u { scale = bitcast<f32>(bfloat16_at(page + p.scales, slot) & 0x7FFFFFFFu); }
    if p.page_scale != 0u { scale *= bitcast<f32>(word(page + p.page_scale)); }
    return scale;
}

fn bias_at(page: u32, slot: u32) -> f32 {
    if BIASES == 0u { return 0.0; }
    return from_float16(bfloat16_at(page + BIASES, slot) >> 16u);
}

fn is_centred(page: u32, slot: u32) -> bool {
    return K.centre != 0u && bfloat16_at(page + K.scales, slot) >= 0x80000000u;
}

fn centre_at(page: u32, channel: u32) -> f32 {
    return bitcast<f32>(bfloat16_at(page + K.centre, channel));
}
