// The order of tokens, their penalties and their noise, for every kernel that draws one.

// A key orders tokens by logit and then by lower id.
DEVICE u64 key_of(float logit, int token) {
  const u32 bits = as_uint(logit + 0.0f);  // -0 ties with +0
  return (u64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | (u32)~token;
}

DEVICE int token_of(u64 key) { return (int)~(u32)key; }
DEVICE float logit_of(u64 key) { return as_float(key >> 63 ? (u32)(key >> 32) & 0x7fffffffu : ~(u32)(key >> 32)); }

DEVICE float penalized(float logit, Adjustment change) {
  return (logit > 0.0f ? logit / change.repeat : logit * change.repeat) - change.penalty;
}

// The finalizer of SplitMix64.
DEVICE u64 mix_bits(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9UL;
  x = (x ^ x >> 27) * 0x94d049bb133111ebUL;
  return x ^ x >> 31;
}

DEVICE u32 random_bits(ChoiceSettings settings, int token) {
  return (u32)(mix_bits(mix_bits(settings.seed + 0x9e3779b97f4a7c15UL) ^ ((u64)settings.position << 32 | (u32)token)) >>
               32);
}

DEVICE float gumbel(u32 draw) {
  // A float cannot hold a draw near 1, which is where the noise is largest; its complement it can.
  const float small = ((float)(draw >> 31 ? ~draw : draw) + 0.5f) * 2.32830644e-10f;  // 2^-32
  return -log(draw >> 31 ? -log1p(-small) : -log(small));
}
