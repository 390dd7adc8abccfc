// The PTX arithmetic that C has no operator for. runtime.h defines the types.

static f64 from_f16(_Float16 x) { return x; }
static _Float16 to_f16(f64 x) { return x; }
static f64 from_bf16(u16 x) { return CONSTANT((u32)x << 16).f32[0]; }

static u16 to_bf16(f64 x) {
    if (isnan(x)) return 0x7fff;
    f32 single = x;
    u32 word = (Register){.f32 = {single}}.u32[0];
    // An inexact float32 is made odd, so that rounding twice gives what rounding once would.
    if (fabs(single) > fabs(x)) word--;
    if (single != x) word |= 1;
    return (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

static f32 flush(f32 x) { return fabs(x) < 0x1p-126f ? x * 0 : x; }

// The scaling keeps the reciprocal in range, as on the device.
static f32 divide_by_reciprocal(f32 a, f32 b) {
    f32 scale = fabs(b) > 0x1p126f ? 0.25f : fabs(b) < 0x1p-126f ? 0x1p24f : 1;
    return (a * scale) * (1 / (b * scale));
}

static s128 saturate(f64 x, int bits, int is_signed) {
    s128 end = (s128)1 << (bits - is_signed), lowest = is_signed ? -end : 0;
    if (isnan(x)) return 0;
    return x >= end ? end - 1 : x <= lowest ? lowest : (s128)x;
}

static u64 extract_bits(s128 value, int start, int length, int is_signed) {
    s128 end = (s128)1 << length, field = value >> start & (end - 1);
    return is_signed && 2 * field >= end ? field - end : field;
}

static u64 insert_bits(u64 field, u64 value, int start, int length) {
    u64 mask = (((s128)1 << length) - 1) << start;
    return (value & ~mask) | (field << start & mask);
}

static u32 permute_bytes(u64 bytes, u32 selectors) {
    Register result;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        s8 byte = bytes >> 8 * (selectors & 7);
        result.s8[i] = selectors & 8 ? byte >> 7 : byte;
    }
    return result.u32[0];
}
