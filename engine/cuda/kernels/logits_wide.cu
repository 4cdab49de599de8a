// The fast kernels of `logits.cu`, with the same arguments. They take f32 or bf16, and get a row's
// statistics and its sampled token from one read of it.

// A running maximum starts here. It is finite, so that subtracting it gives no NaN.
#define LOWEST -1e30f

// A thread takes the same values of a row whether or not that is aligned, so its sums have the same bits.
#define EACH_EIGHT(first, width) for (int first = 8 * (int)threadIdx.x; first < (width); first += 8 * (int)blockDim.x)

DEVICE int is_wide_at(struct Values row, int first, int width) { return ((u64)row.tagged & 14) == 0 && first + 8 <= width; }

// The eight logits from `first` on, with -infinity beyond the row's end.
DEVICE void load_logits(float x[8], struct Values row, int first, int width) {
  if (is_wide_at(row, first, width)) {
    load8(x, row, first);
  } else {
    EIGHT(j) x[j] = first + j < width ? value_at(row, first + j) : MINUS_INFINITY;
  }
}

// Takes eight more logits into a thread's `stats`, and replaces each by its weight exp(z - max). Returns
// the factor that a new maximum has put on all earlier weights. Every product is rounded or fused
// explicitly, so that the sampler and the trainer get the same bits.
DEVICE float add_logits(struct Softmax* stats, float x[8], float scale) {
  float max = stats->max;
  EIGHT(j) x[j] = rounded_product(x[j], scale), max = fmaxf(max, x[j]);
  float shift = stats->max - max, factor = fast_exp2(shift * LOG2_E);
  stats->weighted = fmaf(stats->sum, shift, stats->weighted) * factor;
  stats->sum = rounded_product(stats->sum, factor);
  stats->max = max;
  EIGHT(j) {
    float z = x[j] - max;
    x[j] = fast_exp2(z * LOG2_E);
    stats->sum += x[j];
    stats->weighted += x[j] * fmaxf(z, LOWEST);
  }
  return factor;
}

// Replaces each thread's `stats` by the whole row's. Returns the factor that this puts on its weights.
DEVICE float merge_threads(struct Softmax* stats) {
  float max = block_max(stats->max), shift = stats->max - max, factor = fast_exp2(shift * LOG2_E);
  stats->weighted = block_sum(fmaf(stats->sum, shift, stats->weighted) * factor);
  stats->sum = block_sum(rounded_product(stats->sum, factor));
  stats->max = max;
  return factor;
}

KERNEL(softmax_forward_wide, 1024, float* out; struct Values logits; const struct Scored* rows; i64 width;) {
  struct Scored row = a.rows[blockIdx.x];
  struct Values logits = values_after(a.logits, blockIdx.x * a.width);
  struct Softmax stats = {LOWEST, 0.0f, 0.0f};
  EACH_EIGHT(first, (int)a.width) {
    float x[8];
    load_logits(x, logits, first, (int)a.width);
    add_logits(&stats, x, (float)row.scale);
  }
  merge_threads(&stats);
  if (threadIdx.x > 0) return;
  float* out = a.out + 4 * blockIdx.x;
  out[0] = stats.max;
  out[1] = stats.sum;
  out[2] = stats.weighted;
  out[3] = row.target < 0 ? 0.0f : value_at(logits, row.target);
}

KERNEL(softmax_backward_wide, 1024, struct Values logits; const struct LogitGradient* rows; i64 width;) {
  struct LogitGradient row = a.rows[blockIdx.x];
  struct Values logits = values_after(a.logits, blockIdx.x * a.width);
  int width = (int)a.width, target = (int)row.target;
  float scale = (float)row.scale, max_logit = (float)row.max, log_sum = (float)row.log_sum;
  float entropy = (float)row.entropy, grad_logprob = (float)row.grad_logprob, grad_entropy = (float)row.grad_entropy;
  EACH_EIGHT(first, width) {
    float x[8];
    load_logits(x, logits, first, width);
    EIGHT(j) {
      float logprob = (rounded_product(x[j], scale) - max_logit) - log_sum;
      float gradient = -fast_exp2(logprob * LOG2_E) * (grad_logprob + grad_entropy * (logprob + entropy));
      x[j] = first + j == target ? gradient + grad_logprob : gradient;
    }
    if (is_wide_at(logits, first, width)) {
      store8(logits, first, x);
    } else {
      EIGHT(j) if (first + j < width) set_value(logits, first + j, x[j]);
    }
  }
}

// The statistics of the logits that ran in a race, their number, the largest and the winning token.
struct Race { struct Softmax stats; float count, max_logit; int winner; };

// The CPU's exponential race among the logits from `least` up, in one read.
DEVICE struct Race race_from(float least, struct Values logits, int width, float scale, u64 key, int greedy) {
  struct Race race = {{LOWEST, 0.0f, 0.0f}, 0.0f, MINUS_INFINITY, 0};
  float best = 0.0f;
  EACH_EIGHT(first, width) {
    float x[8];
    load_logits(x, logits, first, width);
    EIGHT(j) {
      if (x[j] < least) x[j] = MINUS_INFINITY;
      else race.count += 1.0f;
      if (greedy && x[j] > race.max_logit) race.winner = first + j;
      race.max_logit = fmaxf(race.max_logit, x[j]);
    }
    best *= add_logits(&race.stats, x, scale);
    if (greedy) continue;
    EIGHT(j) {
      // A token's time, -log(1 - u), is at least u, so most are seen to lose without that logarithm.
      float u = uniform_of(key, first + j);
      if (x[j] <= best * u) continue;
      float speed = x[j] / -log1pf(-u);
      if (speed > best) best = speed, race.winner = first + j;
    }
  }
  best *= merge_threads(&race.stats);
  if (greedy) best = race.max_logit;
  race.count = block_sum(race.count);
  race.max_logit = block_max(race.max_logit);
  // Of equals, the lowest id wins.
  float fastest = block_max(best);
  race.winner = (int)-block_max(best == fastest ? -(float)race.winner : 1.0f - (float)width);
  return race;
}

DEVICE float from_ordered_bits(unsigned bits) { return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits); }

// A number that `count` logits reach, and besides them only those that are tied with the least of them.
DEVICE float top_k_threshold(struct Values logits, int width, float count) {
  unsigned least = 0;
  for (unsigned bit = 0x80000000u; bit >= (holds_bf16(logits) ? 0x10000u : 1u); bit >>= 1) {
    float reaching = 0.0f;
    EACH_EIGHT(first, width) {
      float x[8];
      load_logits(x, logits, first, width);
      EIGHT(j) reaching += ordered_bits(x[j]) < (least | bit) ? 0.0f : 1.0f;
    }
    if (block_sum(reaching) >= count) least |= bit;
  }
  return from_ordered_bits(least);
}

// The filters keep the likeliest tokens, so a winner that they keep would also win among only those.
// Whether they keep it follows from a race among the likelier tokens, whose winner is otherwise the
// next to try. So no threshold is needed, except for `top_p` of what `top_k` leaves.
KERNEL(sample_tokens_wide, RESIDENT(1024, 1), float* out; struct Values logits; float* unpenalized;
       const struct SamplingParams* rows; const i64* ids; i64 width;) {
  const struct SamplingParams* row = a.rows + blockIdx.x;
  struct Values logits = values_after(a.logits, blockIdx.x * a.width);
  int width = (int)a.width, greedy = (int)row->greedy;
  float scale = (float)row->scale;
  int has_top_k = !greedy && row->top_k > 0 && row->top_k < width, has_top_p = !greedy && row->top_p < 1.0;
  int has_min_p = !greedy && (float)row->min_p_offset > MINUS_INFINITY;
  int seen = (int)(row->first_ban - row->first_seen), bans = (int)(row->end_ban - row->first_ban);

  struct Race race = race_from(MINUS_INFINITY, logits, width, scale, row->key, greedy);
  struct Softmax stats = race.stats;
  float bans_matter = bans > 0 && (has_top_k || has_top_p || has_min_p);
  EACH_IN_BLOCK(i, bans) if (a.ids[row->first_ban + i] == race.winner) bans_matter = 1.0f;
  int is_changed = block_max(bans_matter) > 0.0f || seen > 0;
  if (is_changed) {
    EACH_IN_BLOCK(i, seen) {
      i64 id = a.ids[row->first_seen + i];
      if (id >= width) continue;
      float logit = a.unpenalized[row->first_seen + i] = value_at(logits, id);
      set_value(logits, id, logit < 0.0f ? logit * (float)row->penalty : logit / (float)row->penalty);
    }
    __syncthreads();
    EACH_IN_BLOCK(i, bans) {
      i64 id = a.ids[row->first_ban + i];
      if (id < width) set_value(logits, id, MINUS_INFINITY);
    }
    __syncthreads();
  }
  if (is_changed || (has_top_k && has_top_p)) {
    float least = has_top_k && has_top_p ? top_k_threshold(logits, width, (float)row->top_k) : MINUS_INFINITY;
    race = race_from(least, logits, width, scale, row->key, greedy);
  }

  int winner = race.winner;
  float max_logit = race.max_logit, wanted = (float)row->top_p * race.stats.sum;
  for (float logit = value_at(logits, winner); logit < max_logit;) {
    int passes_min_p = !(logit < max_logit + (float)row->min_p_offset);
    if (passes_min_p && !has_top_k && !has_top_p) break;
    // Adding 0 turns -0 into 0, so that the next number up is really larger.
    race = race_from(from_ordered_bits(ordered_bits(logit + 0.0f) + 1), logits, width, scale, row->key, greedy);
    int passes_top_k = !has_top_k || race.count < (float)row->top_k;
    if (passes_min_p && passes_top_k && (!has_top_p || race.stats.sum < wanted)) break;
    if (!(value_at(logits, race.winner) > logit)) break;
    winner = race.winner;
    logit = value_at(logits, winner);
  }

  __syncthreads();
  EACH_IN_BLOCK(i, seen) {
    if (a.ids[row->first_seen + i] == winner) set_value(logits, winner, a.unpenalized[row->first_seen + i]);
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  a.out[3 * blockIdx.x] = (float)winner;
  a.out[3 * blockIdx.x + 1] = rounded_product(value_at(logits, winner), scale) - stats.max;
  a.out[3 * blockIdx.x + 2] = stats.sum;
}
