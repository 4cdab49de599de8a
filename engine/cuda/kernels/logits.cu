// Log-probabilities, their gradient and sampling, with a block for each row of logits.

struct Softmax { float max, sum, weighted; };

// `x * y`, which the compiler may not fuse with a later sum, since the host does not.
DEVICE float rounded_product(float x, float y) { return fmaf(x, y, 0.0f); }

DEVICE float largest(const float* logits, int width) {
  float max_logit = MINUS_INFINITY;
  EACH_IN_BLOCK(i, width) max_logit = fmaxf(max_logit, logits[i]);
  return block_max(max_logit);
}

DEVICE struct Softmax softmax_of(const float* logits, int width, float scale) {
  struct Softmax stats = {rounded_product(largest(logits, width), scale), 0.0f, 0.0f};
  EACH_IN_BLOCK(i, width) {
    float z = rounded_product(logits[i], scale) - stats.max, weight = rounded_product(expf(z), 1.0f);
    stats.sum += weight;
    stats.weighted += weight * z;
  }
  stats.sum = block_sum(stats.sum);
  stats.weighted = block_sum(stats.weighted);
  return stats;
}

// A negative target is in another TP rank's shard of the vocabulary.
struct Scored { double scale; i64 target; };

KERNEL(softmax_forward, 1024, float* out; const float* logits; const struct Scored* rows; i64 width;) {
  struct Scored row = a.rows[blockIdx.x];
  const float* logits = a.logits + blockIdx.x * a.width;
  struct Softmax stats = softmax_of(logits, (int)a.width, (float)row.scale);
  if (threadIdx.x > 0) return;
  float* out = a.out + 4 * blockIdx.x;
  out[0] = stats.max;
  out[1] = stats.sum;
  out[2] = stats.weighted;
  out[3] = row.target < 0 ? 0.0f : logits[row.target];
}

struct LogitGradient { double scale, max, log_sum, entropy, grad_logprob, grad_entropy; i64 target; };

KERNEL(softmax_backward, 1024, float* logits; const struct LogitGradient* rows; i64 width;) {
  struct LogitGradient row = a.rows[blockIdx.x];
  float* logits = a.logits + blockIdx.x * a.width;
  float scale = (float)row.scale, max_logit = (float)row.max, log_sum = (float)row.log_sum;
  float entropy = (float)row.entropy, grad_logprob = (float)row.grad_logprob, grad_entropy = (float)row.grad_entropy;
  EACH_IN_BLOCK(i, a.width) {
    float logprob = (rounded_product(logits[i], scale) - max_logit) - log_sum;
    float gradient = -expf(logprob) * (grad_logprob + grad_entropy * (logprob + entropy));
    logits[i] = i == row.target ? gradient + grad_logprob : gradient;
  }
}

// The CPU's random number for this key and token, in (0, 1].
DEVICE float uniform_of(u64 key, unsigned id) {
  unsigned x = id * 0x9e3779b9u ^ (unsigned)key;
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = ((x ^ x >> 13) + (unsigned)(key >> 32)) * 0xc2b2ae35u;
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x ^= x >> 13;
  return ((float)(int)(x >> 1) + 0.5f) / 2147483648.0f;
}

// Bits that are ordered as the floats are.
DEVICE unsigned ordered_bits(float x) {
  unsigned bits = __float_as_uint(x);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float weight_from(unsigned least, const float* logits, int width, float max_logit, float scale) {
  float sum = 0.0f;
  EACH_IN_BLOCK(i, width) sum += ordered_bits(logits[i]) < least ? 0.0f : expf((logits[i] - max_logit) * scale);
  return block_sum(sum);
}

// The ordered bits of the smallest logit among the likeliest that reach `top_p`, found a bit at a
// time.
DEVICE unsigned top_p_threshold(const float* logits, int width, float max_logit, float scale, float top_p) {
  float wanted = top_p * weight_from(0, logits, width, max_logit, scale);
  unsigned least = 0;
  for (unsigned bit = 0x80000000u; bit > 0; bit >>= 1) {
    float weight = weight_from(least | bit, logits, width, max_logit, scale);
    if (weight >= wanted && weight > 0.0f) least |= bit;
  }
  return least;
}

// Bans the tokens whose logits are below the `top_k` largest, the least of which is found a bit at a
// time. Each thread changes only the logits that it reads.
DEVICE void keep_top_k(float* logits, int width, float top_k) {
  unsigned least = 0;
  for (unsigned bit = 0x80000000u; bit > 0; bit >>= 1) {
    float count = 0.0f;
    EACH_IN_BLOCK(i, width) count += ordered_bits(logits[i]) < (least | bit) ? 0.0f : 1.0f;
    if (block_sum(count) >= top_k) least |= bit;
  }
  EACH_IN_BLOCK(i, width) if (ordered_bits(logits[i]) < least) logits[i] = MINUS_INFINITY;
}

// A row's tokens in `ids` are those that are penalized, from `first_seen`, and then the banned ones.
struct SamplingParams {
  u64 key;
  double scale, top_p, min_p_offset, penalty;
  i64 top_k, greedy, first_seen, first_ban, end_ban;
};

// The CPU's exponential race. `out` gets three floats a row: the token, its scaled logit less the
// largest, and the softmax's sum. The host takes that sum's log, as it does for `softmax_forward`.
// `unpenalized` is scratch memory, with a place for each of `ids`.
KERNEL(sample_tokens, RESIDENT(1024, 1), float *out, *logits, *unpenalized;
       const struct SamplingParams* rows; const i64* ids; i64 width;) {
  struct SamplingParams row = a.rows[blockIdx.x];
  float* logits = a.logits + blockIdx.x * a.width;
  int width = (int)a.width;
  float scale = (float)row.scale;
  struct Softmax stats = softmax_of(logits, width, scale);
  EACH_IN_BLOCK(i, row.first_ban - row.first_seen) {
    i64 id = a.ids[row.first_seen + i];
    if (id >= width) continue;
    float logit = a.unpenalized[row.first_seen + i] = logits[id];
    logits[id] = logit < 0.0f ? logit * (float)row.penalty : logit / (float)row.penalty;
  }
  __syncthreads();
  EACH_IN_BLOCK(i, row.end_ban - row.first_ban) {
    i64 id = a.ids[row.first_ban + i];
    if (id < width) logits[id] = MINUS_INFINITY;
  }
  __syncthreads();
  float max_logit = largest(logits, width);
  if (!row.greedy && row.top_k > 0 && row.top_k < width) keep_top_k(logits, width, (float)row.top_k);
  float min_p_threshold = max_logit + (float)row.min_p_offset;
  unsigned least = 0;
  if (!row.greedy && row.top_p < 1.0) least = top_p_threshold(logits, width, max_logit, scale, (float)row.top_p);
  float best = MINUS_INFINITY;
  int winner = 0;
  EACH_IN_BLOCK(i, width) {
    if (ordered_bits(logits[i]) < least || logits[i] < min_p_threshold) continue;
    float speed = logits[i];
    if (!row.greedy) speed = expf((logits[i] - max_logit) * scale) / -log1pf(-uniform_of(row.key, i));
    if (speed > best) best = speed, winner = i;
  }
  // Of equals, the lowest id wins.
  float fastest = block_max(best);
  winner = (int)-block_max(best == fastest ? -(float)winner : MINUS_INFINITY);
  EACH_IN_BLOCK(i, row.first_ban - row.first_seen) {
    if (a.ids[row.first_seen + i] == winner) logits[winner] = a.unpenalized[row.first_seen + i];
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  a.out[3 * blockIdx.x] = (float)winner;
  a.out[3 * blockIdx.x + 1] = rounded_product(logits[winner], scale) - stats.max;
  a.out[3 * blockIdx.x + 2] = stats.sum;
}
